"""Jobs on machines that exist: this one, or others over SSH. What runs there is in `_keeper/`."""

from tpu_nb._backends.machines.here import here
from tpu_nb._backends.machines.options import refuse_options
from tpu_nb._backends.machines.targets import over_ssh

__all__ = ["here", "over_ssh", "refuse_options"]
