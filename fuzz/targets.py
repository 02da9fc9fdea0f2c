"""Each target gives bytes to a parser, after adding the signatures, checksums and ids that would hide it from a fuzzer.

A parser must accept its input or raise one of our errors. What it accepts must also survive its first use.
"""

import asyncio
import base64
import hashlib
import io
import json
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import safetensors.numpy
import zstandard
from msgspec.msgpack import encode

from commonweight.errors import CommonweightError, ProtocolError
from commonweight.node.requests import Requests
from commonweight.protocol import limits, merkle
from commonweight.protocol.envelope import VERSION, sign, verify
from commonweight.protocol.ids import cid_bytes, content_id
from commonweight.protocol.invite import Invite
from commonweight.protocol.messages import Context, Delegation, Head, Lease, Manifest, Probe, Result, Terms, Verdict
from commonweight.protocol.tokens import pack_tokens
from commonweight.rollout.architecture import longest_turn, parse_config, portable, vocab_size
from commonweight.swarm.addresses import endpoint_of, peer_of
from commonweight.verification.checks import check_shape
from commonweight.verification.proof_file import FORMAT, MAGIC, ProofFile, open_proof
from commonweight.weights import patch_codec
from commonweight.weights.patches import apply_patch, make_patch
from fuzz.samples import INVITE, KEY, MODEL_CONFIG, message_kinds, sample

_RUN = INVITE.run
_KINDS = message_kinds()
_CONFIG = json.dumps(MODEL_CONFIG)
_ANCESTOR = Context(None, pack_tokens([1, 2]))
_RECORD = struct.Struct("<BII")
_OLD = (np.random.default_rng(0).normal(size=301).astype("<f4").view("<u4") >> 16).astype("<u2")
_NEW = _OLD + np.random.default_rng(1).choice([0, 0, 1, 65535, 300], len(_OLD)).astype("<u2")


class Target(NamedTuple):
    name: str
    check: Callable[[bytes], None]
    seed: bytes


def check_input(data: bytes) -> None:
    """The first byte picks a target, and the rest is its input."""
    if data:
        try:
            TARGETS[data[0] % len(TARGETS)].check(data[1:])
        except CommonweightError as error:
            assert len(str(error)) < 6000, "an error repeats its input at length"


def seed_inputs() -> list[bytes]:
    return [bytes([number]) + target.seed for number, target in enumerate(TARGETS)]


def envelope(kind: int, body: bytes) -> bytes:
    tag = bytes([VERSION, kind])
    return tag + KEY.public_key + KEY.sign(b"commonweight" + tag + cid_bytes(_RUN) + body) + body


def _unpack(data: bytes, shape: type):
    """For inputs of several parts."""
    try:
        return msgspec.msgpack.decode(data, type=shape)
    except (ValueError, TypeError, RecursionError):
        raise ProtocolError("The input does not have this target's parts.") from None


# Messages


def _message_target(kind: type) -> Target:
    def check(body: bytes) -> None:
        message = verify(envelope(kind.KIND, body), _RUN, KEY.peer_id, kind).message
        msgspec.msgpack.decode(encode(message), type=kind)  # what we accept, we can pass on
        if isinstance(message, Lease | Probe):
            asyncio.run(Requests(_recall).of(message, _CONFIG, limits.MAX_LEASE_TOKENS))
        elif isinstance(message, Result):
            check_shape(sample(Lease), message, MODEL_CONFIG["vocab_size"])
        elif isinstance(message, Manifest):
            _check_config(message.config)

    return Target(kind.__name__, check, encode(sample(kind, config=_CONFIG)))


async def _recall(_: str) -> Context:
    return _ANCESTOR


def _check_envelope(raw: bytes) -> None:
    signed = verify(raw, _RUN, KEY.peer_id, *_KINDS)
    assert raw == envelope(signed.message.KIND, raw[98:]), "a forged envelope passed"


def _check_config(text: str) -> None:
    settings = parse_config(text)
    assert portable(settings).keys() <= settings.keys()
    assert vocab_size(text) > 0 and 0 < longest_turn(text) <= limits.MAX_TURN_TOKENS


def _check_config_values(data: bytes) -> None:
    _check_config(json.dumps(_unpack(data, dict[str, object]), default=repr, skipkeys=True))


# Invites


def _check_invite_text(data: bytes) -> None:
    invite = Invite.parse(data.decode(errors="surrogateescape"))  # as Python decodes a command's arguments
    assert Invite.parse(str(invite)) == invite
    for address in invite.addresses:
        assert peer_of(address) and 0 < endpoint_of(address).port < 65536


def _check_invite_body(body: bytes) -> None:
    _check_invite_text(b"cw1-" + base64.urlsafe_b64encode(body + hashlib.sha256(body).digest()[:4]))


# Patches


def _check_patch_file(data: bytes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        old, patch, new = (Path(folder, name) for name in ("old", "patch", "new"))
        safetensors.numpy.save_file({"weight": _OLD}, old)
        patch.write_bytes(data)
        apply_patch(old, patch, new)
        assert new.stat().st_size == old.stat().st_size


def _check_patch_parts(data: bytes) -> None:
    header, records = _unpack(data, tuple[object, bytes])
    text = json.dumps(header, default=repr, skipkeys=True).encode()
    _check_patch_file(len(text).to_bytes(8, "little") + text + records)


def _check_patch_record(data: bytes) -> None:
    cutoff, count, body = _unpack(data, tuple[int, int, bytes])
    frame = zstandard.compress(body)
    patch_codec.apply(_OLD.copy(), io.BytesIO(_RECORD.pack(cutoff % 2**8, count % 2**32, len(frame)) + frame))


def _patch_targets() -> list[Target]:
    with tempfile.TemporaryDirectory() as folder:
        old, new, path = (Path(folder, name) for name in ("old", "new", "patch"))
        safetensors.numpy.save_file({"weight": _OLD}, old)
        safetensors.numpy.save_file({"weight": _NEW}, new)
        make_patch(old, new, path)
        patch = path.read_bytes()
    end = 8 + int.from_bytes(patch[:8], "little")
    record = patch_codec.encode(_OLD, _NEW)
    cutoff, count, _ = _RECORD.unpack_from(record)
    return [
        Target("patch file", _check_patch_file, patch),
        Target("patch header", _check_patch_parts, encode([json.loads(patch[8:end]), patch[end:]])),
        Target("patch record", _check_patch_record, encode([cutoff, count, zstandard.decompress(record[9:])])),
    ]


# Proofs

_PROOF_KINDS = (Delegation, Terms, Manifest, Lease, Result, Verdict, Head)
_STAND_INS = {kind: content_id(kind.__name__.encode()) for kind in _PROOF_KINDS}
_ROOT_STAND_IN = hashlib.sha256(b"root").digest()
_FIRST_LEAF = bytes(32)


def _assemble_proof(data: bytes) -> bytes:
    """Signs the bodies in turn, with the ids of the earlier ones in place of their stand-ins."""
    bodies, *rest = _unpack(data, tuple[tuple[(msgspec.Raw,) * len(_PROOF_KINDS)], msgspec.Raw, object, object])
    envelopes, real = {}, {}
    for kind, body in zip(_PROOF_KINDS, map(bytes, bodies), strict=True):
        for stand_in, value in real.items():
            body = body.replace(stand_in, value)
        raw = envelopes[kind.__name__.lower()] = envelope(kind.KIND, body)
        real[_STAND_INS[kind].encode()] = content_id(raw).encode()
        if kind is Verdict:
            log = merkle.Frontier()
            log.append(_FIRST_LEAF)
            log.append(merkle.entry_hash("Verdict", content_id(raw)))
            real[_ROOT_STAND_IN] = log.root()
    links = dict(zip(("contexts", "position", "path"), rest, strict=True))
    return ProofFile(INVITE.root_key, INVITE.nonce, **envelopes, **links).encode()


def _check_proof_file(data: bytes) -> None:
    evidence = open_proof(data)
    assert all(evidence.prompts[turn.prompt] for turn in evidence.lease.turns)
    check_shape(evidence.lease, evidence.result.message, vocab_size(evidence.policy.message.config))


def _proof_targets() -> list[Target]:
    prompts = [{"parent": _ANCESTOR.id, "tokens": pack_tokens([3])}]
    bodies = [
        sample(Delegation),
        sample(Terms),
        sample(Manifest, config=_CONFIG),
        sample(Lease, terms=_STAND_INS[Terms], policy=_STAND_INS[Manifest], prompts=prompts),
        sample(Result, lease=_STAND_INS[Lease]),
        sample(Verdict, lease=_STAND_INS[Lease], result=_STAND_INS[Result]),
        sample(Head, size=2, root=_ROOT_STAND_IN),
    ]
    parts = encode([bodies, [_ANCESTOR], 1, _FIRST_LEAF])
    start = MAGIC + bytes([FORMAT])
    return [
        Target("proof", lambda data: _check_proof_file(_assemble_proof(data)), parts),
        Target("proof file", lambda data: _check_proof_file(start + data), _assemble_proof(parts)[len(start) :]),
    ]


TARGETS = [
    Target("envelope", _check_envelope, sign(KEY, _RUN, sample(Delegation)).raw),
    Target("invite", _check_invite_text, str(INVITE).encode()),
    Target("invite body", _check_invite_body, encode(INVITE)),
    Target("model config", lambda data: _check_config(data.decode(errors="replace")), _CONFIG.encode()),
    Target("model config values", _check_config_values, encode(MODEL_CONFIG)),
    *_patch_targets(),
    *_proof_targets(),
    *map(_message_target, _KINDS),
]
