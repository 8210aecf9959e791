"""A host's log: one JSON object a line, which Cloud Logging indexes by field.

A pod's log does not keep stdout and stderr apart, so each record names its stream, in `printed_to`: GKE's logging
agent keeps `stream` for itself. `n` counts a host's lines within one attempt, so that a reader can tell a repeat or a
gap.
"""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Iterable
from typing import Any

FORMAT = 1
OUTCOME_PART = 96 << 10  # Cloud Logging refuses entries over 256 KiB
OUTCOME_MAX_LINES = 100  # how far from the end of host 0's log an outcome can begin

_one_a_line = json.JSONEncoder(ensure_ascii=False, separators=("\n", ":")).encode


def encode_lines(
    lines: list[str],
    first: int,
    *,
    stream: str,
    host: int,
    attempt: int,
    time: float,
    error: bool = False,
    trial: str = "",
    rank: int | None = None,
) -> bytes:
    if not lines:
        return b""
    # Without a severity of their own, warnings and progress bars on stderr would all count as errors.
    severity = '"ERROR","error":true' if error else '"INFO"' if stream == "stdout" else '"NOTICE"'
    fields = (
        f'"severity":{severity},"printed_to":"{stream}",'
        f'"host":{host},"attempt":{attempt},"t":{time:.6f},"tpu_nb":{FORMAT}'
    )
    fields = f'"trial":"{trial}",{fields}' if trial else fields
    fields = fields if rank is None else f'"rank":{rank},{fields}'
    # All lines at once, which takes 60% of the time of a loop over them. JSON holds no NUL.
    messages = _one_a_line(lines)[1:-1].encode(errors="replace").replace(b"%", b"%%")
    template = b'{"message":' + messages.replace(b"\n", b'\0%d}\n{"message":') + b"\0%d}\n"
    return (template % tuple(range(first, first + len(lines)))).replace(b"\0", f',{fields},"n":'.encode())


def decode_line(raw: str | bytes) -> dict[str, Any] | None:
    """The record on this line, or None for a line that the worker did not write, such as Python failing to start.

    A record has either `message`, `printed_to`, `host`, `attempt`, `t` and `n`, or `outcome`. The first line about a
    failure also has `error`, and a line of a sweep has the key of its `trial`. One of PyTorch's has its `rank`.
    """
    try:
        record = json.loads(raw)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and "tpu_nb" in record else None


def encode_outcome(outcome: bytes) -> bytes:
    data = zlib.compress(outcome, 1)
    starts = range(0, len(data), OUTCOME_PART)
    records = (
        {
            "severity": "DEBUG",
            "tpu_nb": FORMAT,
            "part": part,
            "parts": len(starts),
            "outcome": base64.b64encode(data[start : start + OUTCOME_PART]).decode(),
        }
        for part, start in enumerate(starts)
    )
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def decode_outcome(lines: Iterable[str | bytes]) -> bytes | None:
    """The outcome among the last lines of host 0's log, if all of it is there."""
    parts = [record for record in map(decode_line, lines) if record and "outcome" in record]
    if not parts or [record["part"] for record in parts] != list(range(parts[0]["parts"])):
        return None
    return zlib.decompress(b"".join(base64.b64decode(record["outcome"]) for record in parts))
