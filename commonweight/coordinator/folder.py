"""Where things are in a run's folder. Keys and the run's secret are in `private/` and nowhere else.

What a run is known by: its id, its delegation and its terms. A resume keeps them, and renews the terms if needed.
"""

import hashlib
import hmac
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from commonweight.coordinator.config import RunConfig
from commonweight.errors import UsageError
from commonweight.ledger.records import Launch
from commonweight.ledger.writer import Ledger
from commonweight.protocol.envelope import M, Signed, sign
from commonweight.protocol.ids import Cid, Identity
from commonweight.protocol.invite import Invite, run_id
from commonweight.protocol.limits import MAX_INVITE_ADDRESSES
from commonweight.protocol.messages import Delegation, Terms
from commonweight.runtime.files import write_atomically
from commonweight.swarm.home import load_identity
from commonweight.verification.checks import THRESHOLDS

_SECRET_BYTES = 32


@dataclass(frozen=True)
class Signer:
    """The coordinator's voice in one run."""

    identity: Identity
    run: Cid
    secret: bytes

    def sign(self, message: M) -> Signed[M]:
        return sign(self.identity, self.run, message)

    def seed(self, task: str, member: int, turn: int, attempt: int) -> bytes:
        return hmac.digest(self.secret, f"{task} {member} {turn} {attempt}".encode(), hashlib.sha256)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.tokenizer = self.path / "tokenizer"
        self._private = self.path / "private"

    def root_key(self) -> Identity:
        return load_identity(self._private / "root.key")

    def create_signer(self, run: Cid) -> Signer:
        self.root_key()
        write_atomically(self._private / "secret", secrets.token_bytes(_SECRET_BYTES), mode=0o600)
        load_identity(self._private / "coordinator.key")
        return self.signer(run)

    def signer(self, run: Cid) -> Signer:
        key, secret = self._private / "coordinator.key", self._private / "secret"
        for path in (key, secret):
            if not path.is_file():
                raise UsageError(f"{path} is missing, and the run can't go on without it; restore it from a backup.")
        return Signer(load_identity(key), run, secret.read_bytes())


@dataclass(frozen=True)
class RunIdentity:
    root_key: bytes
    nonce: bytes
    signer: Signer
    delegation: Signed[Delegation]
    terms: Signed[Terms]

    def invite(self, addresses: list[str]) -> Invite:
        if not addresses:
            raise UsageError("Nodes would have no address to dial; set swarm.listen or swarm.entry_peers.")
        return Invite(self.root_key, self.nonce, addresses[:MAX_INVITE_ADDRESSES])


def draw_up(config: RunConfig, folder: RunFolder, ledger: Ledger) -> RunIdentity:
    launch, delegation = ledger.last_record(Launch), ledger.last_message(Delegation)
    if launch and delegation:
        invite = Invite.parse(launch.invite)
        root_key, nonce, signer = invite.root_key, invite.nonce, folder.signer(invite.run)
        if signer.identity.peer_id != delegation.message.coordinator:
            raise UsageError(f"The coordinator's key in {folder.path} is not this run's; restore it from a backup.")
        earlier_terms = ledger.last_message(Terms)
    else:
        root, nonce = folder.root_key(), secrets.token_bytes(16)
        root_key, signer = root.public_key, folder.create_signer(run_id(root.public_key, nonce))
        delegation = sign(root, signer.run, Delegation(0, signer.identity.peer_id))
        earlier_terms = None
    return RunIdentity(root_key, nonce, signer, delegation, terms_for(config, signer, earlier_terms))


def terms_for(config: RunConfig, signer: Signer, earlier: Signed[Terms] | None) -> Signed[Terms]:
    precision = config.verification.precision
    calibrated = earlier is not None and earlier.message.precision == precision
    terms = Terms(
        number=earlier.message.number if earlier else 0,
        model=Path(config.model).name if os.path.isabs(config.model) else config.model,
        precision=precision,
        replay_precision="float32",
        thresholds=earlier.message.thresholds if earlier and calibrated else THRESHOLDS[precision],
        max_lag=config.train.max_lag,
        verifiers=[signer.identity.peer_id, *config.verification.verifiers],
    )
    if earlier is None:
        return signer.sign(terms)
    return earlier if terms == earlier.message else signer.sign(replace(terms, number=terms.number + 1))
