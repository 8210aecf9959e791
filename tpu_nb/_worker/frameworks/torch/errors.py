"""Reading PyTorch's errors and warnings."""

from __future__ import annotations

import re

# The layers between a module's call and its `forward`, and around each collective.
OWN_FRAMES = (
    r"torch[/\\](nn[/\\]modules[/\\]module|distributed[/\\]c10d_logger|utils[/\\]_contextlib|_compile|_ops|"
    r"_dynamo[/\\]eval_frame)\.py"
)
PEER_GONE = re.compile(
    r"gloo/transport/.*(closed by (remote )?peer|reset by peer|Broken pipe|Connection refused|Timed out|Socket closed)",
    re.DOTALL,
)
_LOG_STAMP = re.compile(r"^(?:\[rank\d+\]: ?)?(?:\[([IWEF])\d{3,4} [\d:.]+ |([IWEF])\d{4} [\d:.]+ \d+ )", re.MULTILINE)


def without_log_stamps(text: str) -> str:
    return _LOG_STAMP.sub(lambda found: f"[{found[1]} " if found[1] else f"{found[2]} ", text)


def breaks_collectives(error: BaseException) -> bool:
    """Gloo remembers a failure, and the same ranks fail from then on."""
    return isinstance(error, RuntimeError) and "gloo/transport/" in str(error)
