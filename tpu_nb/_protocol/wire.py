"""The wire: proving the job's secret, then frames.

A frame is two lengths, a JSON header and a binary payload. A message with bulk data lists the `sizes` of its buffers
in its header, and their bytes follow in `more` frames, so relays hold a piece at a time and other messages can pass
in between. `messages.py` has the headers.
"""

from __future__ import annotations

import contextlib
import hmac
import io
import itertools
import json
import mmap
import secrets
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar, cast

VERSION = 1
HEARTBEAT = 2.0

MAX_HEADER = 32 << 20
PIECE = 1 << 20
_HUGE = 4 << 20
NONCE = 32
PROOF = 32
LENGTHS = struct.Struct("!II")

Header = Mapping[str, Any]
Buffer = bytes | bytearray | memoryview
Frame = tuple[Any, Buffer]  # whoever reads one knows which messages to expect
Reader = Callable[[memoryview], int | None]
H = TypeVar("H", bound=Header)

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class WireError(ConnectionError):
    """The other end broke the protocol."""


class SecretRefused(WireError):
    """The hub hung up on our proof. So does one that is just ending."""


class Socket(Protocol):
    def sendall(self, data: bytes | memoryview, /) -> None: ...

    def recv_into(self, buffer: memoryview, /) -> int: ...


def proof(token: str, side: bytes, nonces: bytes) -> bytes:
    return hmac.digest(token.encode(), side + nonces, "sha256")


def prove(sock: Socket, token: str) -> int:
    """The caller's half of the handshake. Each side shows that it has the token, which itself is never sent.

    Returns the hub's wire version. The handshake itself is the same in every version.
    """
    nonces = bytes(read_exactly(sock.recv_into, NONCE)) + secrets.token_bytes(NONCE)
    sock.sendall(nonces[NONCE:] + proof(token, b"caller", nonces))
    try:
        answer = read_exactly(sock.recv_into, PROOF + 2)
    except ConnectionResetError:
        raise SecretRefused("the hub did not accept the job's secret") from None
    if not hmac.compare_digest(answer[:PROOF], proof(token, b"hub", nonces)):
        raise WireError("the other end does not have this job's secret")
    return int.from_bytes(answer[PROOF:], "big")


def challenge(sock: Socket, token: str) -> None:
    """The other half, for a server that has a thread for each caller."""
    sock.sendall(nonce := secrets.token_bytes(NONCE))
    answer = bytes(read_exactly(sock.recv_into, NONCE + PROOF))
    if not hmac.compare_digest(answer[NONCE:], proof(token, b"caller", nonce + answer[:NONCE])):
        raise WireError("the caller does not have this job's secret")
    sock.sendall(proof(token, b"hub", nonce + answer[:NONCE]) + VERSION.to_bytes(2, "big"))


def encode(header: Header, payload: Buffer = b"") -> bytes:
    return encode_head(header, len(payload)) + payload


def encode_head(header: Header, payload_size: int) -> bytes:
    text = _to_json(header).encode()
    check_lengths(len(text), 0)  # here, where the sender can still say so
    return LENGTHS.pack(len(text), payload_size) + text


def with_fields(header: H, fields: Header) -> H:
    """For a message whose type includes a record's."""
    return cast(H, {**header, **fields})


def with_text(header: H, text: str) -> tuple[H, bytes]:
    """A frame that carries text: as its payload if it fits, since JSON is slow to quote a flood."""
    payload = text.encode(errors="surrogatepass")
    return (header, payload) if len(payload) <= PIECE else (with_fields(header, {"text": text}), b"")


def text_of(header: Header, payload: Buffer) -> str:
    return header.get("text") or str(payload, "utf-8", "surrogatepass")


def check_lengths(header_size: int, payload_size: int) -> None:
    if header_size > MAX_HEADER or payload_size > PIECE:
        raise WireError(f"a frame is too large: its header may have {MAX_HEADER:,} bytes, and its payload {PIECE:,}")


def decode_header(text: Buffer) -> Any:
    try:
        header = json.loads(str(text, "utf-8"))
    except (ValueError, RecursionError) as error:
        raise WireError("a frame's header is not JSON") from error
    if not isinstance(header, dict) or not isinstance(header.get("type"), str):
        raise WireError("a frame's header has no type")
    return header


def read_exactly(read_into: Reader, size: int) -> bytearray:
    data = bytearray(size)
    _fill(memoryview(data), read_into)
    return data


def _fill(rest: memoryview, read_into: Reader) -> None:
    while rest:
        count = read_into(rest)
        if not count:
            raise ConnectionResetError("the connection closed")
        rest = rest[count:]


def read_head(read_into: Reader) -> tuple[Any, int]:
    """A frame's header, and the size of the payload that follows."""
    header_size, payload_size = LENGTHS.unpack(read_exactly(read_into, LENGTHS.size))
    check_lengths(header_size, payload_size)
    return decode_header(read_exactly(read_into, header_size)), payload_size


def read_frame(read_into: Reader) -> Frame:
    header, payload_size = read_head(read_into)
    return header, read_exactly(read_into, payload_size)


def stored_frames(data: bytes) -> Iterator[Frame]:
    """Tasks and outcomes are stored as the frames that would have crossed the wire."""
    file = io.BytesIO(data)
    while file.tell() < len(data):
        yield read_frame(file.readinto)


def message_frames(header: Header, buffers: Sequence[Buffer] = ()) -> Iterator[bytes]:
    return itertools.starmap(encode, cut_message(header, buffers))


def cut_message(header: Header, buffers: Sequence[Buffer]) -> Iterator[Frame]:
    """Each buffer must be flat bytes."""
    header = {**header, "sizes": list(map(len, buffers))}
    for piece in _pieces(buffers):
        yield header, piece
        header = {"type": "more", "id": header["id"]}


def _pieces(buffers: Iterable[Buffer]) -> Iterator[Buffer]:
    """At least one piece. Small buffers share a piece, and large ones are cut without a copy."""
    views: list[memoryview] = []
    room = PIECE
    for buffer in buffers:
        rest = memoryview(buffer)
        while rest:
            if not room:
                yield views[0] if len(views) == 1 else b"".join(views)
                views, room = [], PIECE
            views.append(rest[:room])
            rest = rest[room:]
            room -= len(views[-1])
    yield b"".join(views)


class Message(Generic[H]):
    """A message being put together from its frames."""

    def __init__(self, header: H, payload: Buffer = b"") -> None:
        self.header = header
        self.buffers: list[Buffer] = []
        sizes = header.get("sizes", [])
        if not isinstance(sizes, list) or not all(isinstance(size, int) and size >= 0 for size in sizes):
            raise WireError("a message's sizes are not byte counts")
        self._sizes = iter(sizes)
        self._missing: int = sum(sizes)
        self._room = memoryview(b"")
        if payload or (sizes and not self._missing):
            self.add(payload)

    @property
    def complete(self) -> bool:
        return not self._missing

    def add(self, payload: Buffer) -> None:
        self.read(io.BytesIO(payload).readinto, len(payload))

    def read(self, read_into: Reader, size: int) -> None:
        """Takes a payload straight from its source. Another thread sees `complete` only once all of it is there."""
        if size > self._missing:
            raise WireError("a message is longer than it said")
        missing = self._missing - size
        while size:
            if not self._room:
                self.buffers.append(_new_buffer(next(self._sizes)))
                self._room = memoryview(self.buffers[-1])
            count = min(size, len(self._room))
            _fill(self._room[:count], read_into)
            self._room, size = self._room[count:], size - count
        if not missing:
            self.buffers.extend(bytearray() for _ in self._sizes)
            self._room = memoryview(b"")
        self._missing = missing


def _new_buffer(size: int) -> Buffer:
    if size < _HUGE:
        return bytearray(size)
    # Touching ordinary pages for the first time would cost more than all the copying.
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise WireError(f"a message of {size:,} bytes does not fit in memory") from None
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)


def to_ranges(hosts: Iterable[int]) -> list[list[int]]:
    """Host numbers as [first, last] pairs, so that "all of them" is short however many there are."""
    ranges: list[list[int]] = []
    for host in sorted(hosts):
        if ranges and ranges[-1][1] == host - 1:
            ranges[-1][1] = host
        else:
            ranges.append([host, host])
    return ranges


def from_ranges(ranges: Iterable[Sequence[int]]) -> list[int]:
    return [host for first, last in ranges for host in range(first, last + 1)]
