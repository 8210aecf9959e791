"""Cloud TPU VMs: Google's API finds and makes the slices, and each is then a set of machines over SSH."""

from tpu_nb._backends.tpu_vms.backend import TpuVmBackend

__all__ = ["TpuVmBackend"]
