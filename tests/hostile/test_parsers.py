"""Whatever a parser is given, it accepts it or raises one of our errors. test_fuzz_targets.py has the rest."""

import asyncio
import json
import math
from argparse import ArgumentTypeError
from contextlib import suppress

import msgspec
import pytest
import safetensors
from hypothesis import given
from hypothesis import strategies as st

from commonweight.cli.parser import units
from commonweight.coordinator import config
from commonweight.errors import ProtocolError, UsageError
from commonweight.model.config import longest_turn, vocab_size
from commonweight.protocol.ids import Cid, cid_bytes, cid_of_digest
from commonweight.protocol.invite import Invite
from commonweight.swarm.addresses import check_announce_address, endpoint_of, peer_of
from commonweight.swarm.home import kept_listen_addresses, load_identity
from commonweight.swarm.wire import read_frame
from commonweight.weights.safetensors_header import read_header
from fuzz.samples import ADDRESSES, KEY, MODEL_CONFIG
from tests.hostile.strategies import few, numbers, spliced, values, words


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers")


@few
@given(st.integers(0, 12) | st.integers(0, 2**32 - 1), st.binary(max_size=12))
def test_a_frame_is_whole_or_refused_and_its_length_is_checked_first(length, data):
    async def read():
        reader = asyncio.StreamReader()
        reader.feed_data(length.to_bytes(4, "big") + data)
        reader.feed_eof()
        return await read_frame(reader, 8)

    if length <= min(8, len(data)):
        assert asyncio.run(read()) == data[:length]
    else:
        with pytest.raises(ProtocolError if length > 8 else asyncio.IncompleteReadError):
            asyncio.run(read())


@few
@given(st.binary(min_size=32, max_size=32))
def test_every_digest_has_a_valid_content_id(digest):
    assert cid_bytes(msgspec.convert(cid_of_digest(digest), Cid))[4:] == digest


address_parts = words | st.sampled_from(["/", "/tcp/", "/p2p/", "/p2p-circuit", "/unix/a", "%eth0", "0", "..", "٣"])


@few
@given(st.sampled_from(ADDRESSES).flatmap(lambda address: spliced(address, address_parts)))
def test_an_address(text):
    with suppress(UsageError):
        assert text.endswith(f"/p2p/{peer_of(text)}")
        assert endpoint_of(text).is_dialable
    with suppress(UsageError):
        check_announce_address(text.partition("/p2p/")[0])


@few
@given(st.builds(Invite, st.binary(min_size=32, max_size=32), st.just(bytes(16)), st.just(ADDRESSES[:1])), st.data())
def test_a_changed_invite_never_leads_to_another_run(invite, data):
    assert Invite.parse(str(invite)) == invite
    with suppress(UsageError):
        assert Invite.parse(data.draw(spliced(str(invite), words))) == invite


config_keys = words | st.sampled_from([*MODEL_CONFIG, "__float__", "rope_scaling", "rope_type", "auto_map"])


@few
@given(st.dictionaries(config_keys, values(config_keys), max_size=3))
def test_a_model_config(changes):
    text = json.dumps(MODEL_CONFIG | changes)
    with suppress(ProtocolError):
        assert vocab_size(text) > 0 and longest_turn(text) > 0
        assert "auto_map" not in changes


sizes = st.lists(st.sampled_from([0, 2, 4, 8]) | numbers, max_size=3)
tensor_changes = st.dictionaries(
    st.sampled_from(["dtype", "shape", "data_offsets"]), st.sampled_from(["U8", "F4", "F32"]) | sizes, max_size=2
)


@few
@given(tensor_changes, st.dictionaries(st.just("__metadata__"), values()))
def test_a_safetensors_header_that_we_accept_is_one_that_the_library_accepts(folder, changes, metadata):
    text = json.dumps({"a": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]} | changes} | metadata).encode()
    (path := folder / "shard").write_bytes(len(text).to_bytes(8, "little") + text + bytes(4))
    with path.open("rb") as file, suppress(ProtocolError):
        assert read_header(file, "The shard").raw == path.read_bytes()[:-4]
        assert [name for name, _ in safetensors.deserialize(path.read_bytes())] == ["a"]


@few
@given(spliced(KEY.to_key_file(), st.binary(max_size=4)))
def test_a_key_file_is_its_own_key_or_is_refused_and_kept(folder, data):
    (path := folder / "key").write_bytes(data)
    with suppress(UsageError):
        assert load_identity(path).peer_id == KEY.peer_id
    assert path.read_bytes() == data


@few
@given(st.dictionaries(st.sampled_from(["format", "configured", "listening", "x"]), values(), max_size=2))
def test_a_file_of_kept_ports(folder, changes):
    (folder / "ports.json").write_text(json.dumps({"format": 1, "configured": ["a"], "listening": ["b"]} | changes))
    with suppress(UsageError):
        assert all(isinstance(address, str) for address in kept_listen_addresses(folder, ["a"]))


amount_parts = words | st.sampled_from(["-", ".", ",", "e9", "i", "t", "\N{KELVIN SIGN}", "٣", "inf", "0", "/s", "\n"])


@few
@given(spliced("2.5GB", amount_parts), spliced("20Mbit/s", amount_parts))
def test_a_size_and_a_rate_are_positive_and_finite(size, rate):
    with suppress(ArgumentTypeError):
        assert 0 < units.size(size) < math.inf
    with suppress(ArgumentTypeError):
        assert 0 < units.rate(rate) < math.inf


RUN_TOML = b"""model = "owner/name"
[[environment]]
kind = "math"
data = "train.jsonl"
[budget]
tokens = [32, 96]
"""
TOML_VALUES = [
    *("true", "-1", "0", "0.5", "1e999", "nan", "9" * 400, "9" * 5000, "1979-05-27", "07:32:00", "unquoted", ""),
    *('""', '"\\u0000"', '"~nobody/x"', '"x.py:f"', '"{"', f'"{"x" * 5000}"', '"9999999999999999999999999 GB"'),
    *("[]", "[0]", "[-1]", '[""]', "[[]]", "[{}]", f"[{'9' * 400}]", "{}", "{a = 1}", "[" * 2000),
]
SETTINGS = [name for name, _ in config.settings()]


@pytest.mark.parametrize("section", sorted({name.rpartition(".")[0] for name in SETTINGS}))
def test_any_value_for_any_setting(folder, section):
    (path := folder / "run.toml").write_bytes(RUN_TOML)
    for name in [section or "model", *(name for name in SETTINGS if name.rpartition(".")[0] == section)]:
        for value in TOML_VALUES:
            with suppress(UsageError):
                json.dumps(config.load_config(path, [f"{name}={value}"]).as_plain_data(), allow_nan=False)


@few
@given(
    spliced(RUN_TOML, st.binary(max_size=4) | st.sampled_from([b"\n[train]\n", b"\n[[budget]]\n", b".a", b"\xff\xfe"]))
)
def test_a_damaged_run_toml(folder, data):
    (path := folder / "run.toml").write_bytes(data)
    with suppress(UsageError):
        assert config.load_config(path).environment
