"""Where things are in a run's folder. Keys and the run's secret are in `private/` and nowhere else."""

import hashlib
import hmac
import secrets
from dataclasses import dataclass
from pathlib import Path

from commonweight.errors import UsageError
from commonweight.protocol.envelope import M, Signed, sign
from commonweight.protocol.ids import Cid, Identity
from commonweight.runtime.files import write_atomically
from commonweight.swarm.home import load_identity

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
