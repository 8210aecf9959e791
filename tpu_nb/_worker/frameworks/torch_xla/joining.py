"""The process group, which serves checkpoints, is joined as under `framework="torch"`."""

from tpu_nb._worker.frameworks.torch.joining import after_join, install

__all__ = ["after_join", "install"]
