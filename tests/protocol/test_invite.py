import pytest

from commonweight.errors import UsageError
from commonweight.protocol.invite import Invite

INVITE = Invite(bytes(range(32)), bytes(16), ["/ip4/127.0.0.1/tcp/4001/p2p/x"])
TEXT = str(INVITE)


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        f"  {TEXT}\r\n",
        f"`{TEXT}`",
        f"\u201c{TEXT}\u201d.",
        f"{TEXT[:40]}\n {TEXT[40:]}",
        f"\ufeff{TEXT[:40]}\u200b{TEXT[40:]}",
    ],
)
def test_an_invite_survives_being_pasted(text):
    assert Invite.parse(text) == INVITE


def test_the_run_id_depends_on_key_and_nonce_alone():
    assert Invite(INVITE.root_key, INVITE.nonce, ["elsewhere"]).run == INVITE.run
    assert Invite(bytes(32), INVITE.nonce, INVITE.addresses).run != INVITE.run
    assert Invite(INVITE.root_key, b"1" * 16, INVITE.addresses).run != INVITE.run


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not an invite"),
        ("hello", "not an invite"),
        ("cw1-", "damaged"),
        ("cw1-é", "damaged"),
        (TEXT[:-5], "damaged"),
        (TEXT[:20] + "AAAA" + TEXT[24:], "damaged"),
        (str(Invite(INVITE.root_key, INVITE.nonce, ["/ip6/::1" * 65])), "damaged"),
        ("cw2-" + TEXT[4:], "newer release"),
        (TEXT * 100, "longer than"),
    ],
)
def test_a_bad_invite_names_the_cause(text, cause):
    with pytest.raises(UsageError, match=cause):
        Invite.parse(text)
