"""Reading JAX's errors and warnings."""

from __future__ import annotations

import re

OWN_FRAMES = r"jax[/\\]_src"
_COPIES = ("UnfilteredStackTrace", "SimplifiedTraceback", "JaxStackTraceBeforeTransformation")
ABORT_WORDS = "JAX distributed service detected fatal errors"
PEER_GONE = re.compile(
    r"Gloo .*(closed by peer|reset by peer|Broken pipe|Connection refused|DEADLINE_EXCEEDED|Timed out|Socket closed)"
    rf"|{ABORT_WORDS}|Shutdown barrier has failed",
    re.DOTALL,
)
_TIME = r"\d\d:\d\d:\d+[.,]\d+"
_LOG_STAMP = re.compile(  # as Abseil, TSL and JAX's own logger write them
    rf"^(?:([IWEF])\d{{4}} {_TIME} +\d+ |[\d-]{{10}} {_TIME}: ([IWEF]) |([A-Z]+):[\d-]{{10}} {_TIME}:)", re.MULTILINE
)


def without_log_stamps(text: str) -> str:
    return _LOG_STAMP.sub(lambda found: f"{found[1] or found[2] or found[3]} ", text)


def is_copy(cause: BaseException) -> bool:
    """JAX chains an error to copies of itself that have other frames."""
    return type(cause).__name__ in _COPIES


def is_own_note(note: str) -> bool:
    return "JAX has removed its internal frames" in note


def breaks_collectives(error: BaseException) -> bool:
    """Gloo remembers a failure, and the same devices fail from then on."""
    return type(error).__name__ in ("JaxRuntimeError", "XlaRuntimeError", "ValueError") and "Gloo " in str(error)
