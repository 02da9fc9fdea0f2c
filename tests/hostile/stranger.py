"""Just enough libp2p (TLS, yamux) to be a peer for a few milliseconds of CPU, and to send what no real node would."""

import asyncio
import datetime
import ssl
import struct
import tempfile
from contextlib import suppress
from itertools import count

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from commonweight.protocol.envelope import sign, verify
from commonweight.protocol.ids import Identity
from commonweight.protocol.messages import WORK_PROTOCOL
from commonweight.swarm.addresses import endpoint_of, peer_of
from commonweight.swarm.wire import frame

_HEADER = struct.Struct(">xBHII")  # type, flags, stream, length
_DATA, _WINDOW, _PING = 0, 1, 2
_SYN, _ACK, _FIN, _RST = 1, 2, 4, 8
_FIRST_WINDOW = 256 << 10
_KEY_EXTENSION = x509.ObjectIdentifier("1.3.6.1.4.1.53594.1.1")


class Stranger:
    """A fresh key with one connection to the first address of an invite."""

    def __init__(self, invite):
        self.key = Identity.generate()
        self.run = invite.run
        self._address = invite.addresses[0]
        self._streams = {}
        self._numbers = count(1, 2)

    async def __aenter__(self):
        endpoint = endpoint_of(self._address)
        assert endpoint.host == "127.0.0.1"
        self._reader, self._writer = await asyncio.open_connection(endpoint.host, endpoint.port)
        self._writer.write(proposal := _proposal("/tls/1.0.0"))
        assert await self._reader.readexactly(len(proposal)) == proposal
        await self._writer.start_tls(_tls_context(self.key))
        self._listening = asyncio.create_task(self._listen())
        return self

    async def __aexit__(self, *_):
        self._writer.transport.abort()
        await self._listening

    def open(self, protocol=WORK_PROTOCOL, data=b""):
        """`data` must fit the first window."""
        stream = Stream(self._send, next(self._numbers), _proposal(protocol))
        self._streams[stream.number] = stream
        stream.start(data)
        return stream

    async def call(self, data, protocol=WORK_PROTOCOL):
        """The reply to these very bytes, or None if the stream is closed without one."""
        stream = self.open(protocol)
        await stream.write(data)
        return await stream.reply()

    def signed(self, message):
        return frame(sign(self.key, self.run, message).raw)

    async def request(self, message, *replies):
        raw = await self.call(self.signed(message))
        return None if raw is None else verify(raw, self.run, peer_of(self._address), *replies).message

    def _send(self, kind, flags, stream, length, data=b""):
        if not self._writer.is_closing():
            self._writer.write(_HEADER.pack(kind, flags, stream, length) + data)

    async def _listen(self):
        with suppress(OSError, asyncio.IncompleteReadError):
            while True:
                kind, flags, number, length = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
                data = await self._reader.readexactly(length) if kind == _DATA else b""
                if stream := self._streams.get(number):
                    stream.hear(data, length if kind == _WINDOW else 0, closed=flags & (_FIN | _RST))
                elif flags & _SYN:  # a ping is answered, and a stream of the other side's refused
                    self._send(*((_PING, _ACK, 0, length) if kind == _PING else (_WINDOW, _RST, number, 0)))
        for stream in self._streams.values():
            stream.hear(b"", 0, closed=True)


class Stream:
    def __init__(self, send, number, proposal):
        self.number = number
        self.closed = False  # by the other side
        self._send, self._proposal = send, proposal
        self._window, self._heard = _FIRST_WINDOW, bytearray()
        self._news = asyncio.Event()

    def start(self, data):
        self._put(_SYN, self._proposal + data)

    async def write(self, data):
        """Gives up if the other side closes the stream."""
        rest = memoryview(data)
        while rest and not self.closed:
            if size := min(self._window, len(rest)):
                self._put(0, rest[:size])
                rest = rest[size:]
            else:
                await self._wait()

    async def reply(self):
        """Never widens the window, so a reply must fit the first."""
        start = len(self._proposal) + 4
        while len(self._heard) < start + int.from_bytes(self._heard[start - 4 : start], "big"):
            if self.closed:
                return None
            await self._wait()
        assert self._heard.startswith(self._proposal)
        self.close()
        return bytes(self._heard[start:])

    def close(self):
        self._send(_WINDOW, _FIN, self.number, 0)

    def hear(self, data, window, closed):
        self._heard += data
        self._window += window
        self.closed |= bool(closed)
        self._news.set()

    def _put(self, flags, data):
        self._window -= len(data)
        self._send(_DATA, flags, self.number, len(data), data)

    async def _wait(self):
        self._news.clear()
        await self._news.wait()


def _proposal(protocol):
    """In multistream-select, the other side agrees by sending the same bytes."""
    return b"".join(bytes([len(name) + 1]) + name.encode() + b"\n" for name in ("/multistream/1.0.0", protocol))


def _tls_context(identity):
    """With a certificate for a key of its own, in which `identity` vouches for that key."""
    key, name = Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=stranger")
    public = key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    signature = identity.sign(b"libp2p-tls-handshake:" + public)
    vouching = b"\x30\x68\x04\x24\x08\x01\x12\x20" + identity.public_key + b"\x04\x40" + signature  # DER
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), serial_number=1)
        .not_valid_before(datetime.datetime(2000, 1, 1))
        .not_valid_after(datetime.datetime(3000, 1, 1))
        .add_extension(x509.UnrecognizedExtension(_KEY_EXTENSION, vouching), critical=False)
        .sign(key, None)
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # the replies' signatures are checked instead
    context.set_alpn_protocols(["/yamux/1.0.0", "libp2p"])
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(certificate.public_bytes(Encoding.PEM))
        file.write(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        context.load_cert_chain(file.name)
    return context
