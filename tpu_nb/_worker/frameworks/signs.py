"""What the frameworks' errors mean. The hub and the notebook ask too, and know only the words."""

from __future__ import annotations

from collections.abc import Iterable

from tpu_nb._worker.frameworks.jax import errors as of_jax
from tpu_nb._worker.frameworks.torch import errors as of_torch

OWN_FRAMES = f"{of_jax.OWN_FRAMES}|{of_torch.OWN_FRAMES}"


def blames_a_peer(lines: Iterable[str]) -> bool:
    """Whether an error's message, or a dead Python's last output, says that it only followed another's end."""
    return any(of_jax.PEER_GONE.search(line) or of_torch.PEER_GONE.search(line) for line in lines)


def is_out_of_memory(message: str) -> bool:
    return "RESOURCE_EXHAUSTED" in message or "can't allocate memory" in message


def without_log_stamps(text: str) -> str:
    """The time and the process id keep the hosts' warnings from merging. The job's log has them."""
    return of_torch.without_log_stamps(of_jax.without_log_stamps(text))


def join_failure(title: str, error: Exception) -> str:
    text = f"{title} failed with {type(error).__name__}: {str(error)[:4000]}"
    if "backend 'tpu'" in str(error):
        text += '\nThe host did not get its TPU. To run on its CPUs instead, pass env={"JAX_PLATFORMS": "cpu"}.'
    return text
