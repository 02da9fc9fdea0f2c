"""Content ids (CIDv1, raw, sha2-256, base32) and Ed25519 identities, whose public key is their libp2p peer id."""

import base64
import hashlib
from functools import lru_cache
from typing import Annotated, Self

import base58
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec import Meta

from commonweight.errors import ProtocolError

# The first and last letters have spare bits, which must be zero, or one id could be spelled in several ways.
Cid = Annotated[str, Meta(pattern=r"^bafkrei[a-h][a-z2-7]{50}[aeimquy4]\Z")]
PeerId = Annotated[str, Meta(pattern=r"^12D3KooW[1-9A-HJ-NP-Za-km-z]{44}\Z")]

CID_TEXT_PREFIX = "bafkrei"
_CID_PREFIX = b"\x01\x55\x12\x20"
_PEER_ID_PREFIX = b"\x00\x24\x08\x01\x12\x20"  # an identity multihash of libp2p's PublicKey message
_KEY_FILE_PREFIX = b"\x08\x01\x12\x40"  # libp2p's PrivateKey message


def content_id(data: bytes) -> Cid:
    return cid_of_digest(hashlib.sha256(data).digest())


def cid_of_digest(sha256_digest: bytes) -> Cid:
    return "b" + base64.b32encode(_CID_PREFIX + sha256_digest).decode().lower().rstrip("=")


@lru_cache(maxsize=64)  # every signature covers the run id
def cid_bytes(cid: Cid) -> bytes:
    """Return a content id's 36-byte binary form."""
    return base64.b32decode(cid[1:].upper() + "======")


@lru_cache(maxsize=1 << 14)  # base58 is slow, and every request names its peer twice
def peer_id_of(public_key: bytes) -> PeerId:
    return base58.b58encode(_PEER_ID_PREFIX + public_key).decode()


def check_signature(public_key: bytes, signature: bytes, data: bytes) -> None:
    try:
        Ed25519PublicKey.from_public_bytes(public_key).verify(signature, data)
    except InvalidSignature:
        raise ProtocolError("The message's signature is wrong.") from None


class Identity:
    """An Ed25519 key pair, which signs messages and names a libp2p peer."""

    def __init__(self, key: Ed25519PrivateKey) -> None:
        self._key = key
        self.public_key = key.public_key().public_bytes_raw()
        self.peer_id = peer_id_of(self.public_key)

    @classmethod
    def generate(cls) -> Self:
        return cls(Ed25519PrivateKey.generate())

    @classmethod
    def from_key_file(cls, data: bytes) -> Self:
        identity = cls(Ed25519PrivateKey.from_private_bytes(data[len(_KEY_FILE_PREFIX) :][:32]))
        if identity.to_key_file() != data:
            raise ValueError("not a libp2p Ed25519 private key")
        return identity

    def to_key_file(self) -> bytes:
        return _KEY_FILE_PREFIX + self._key.private_bytes_raw() + self.public_key

    def sign(self, data: bytes) -> bytes:
        return self._key.sign(data)
