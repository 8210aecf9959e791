"""The environment variables of a host. Every Python process there imports this module, so it imports nothing."""

# Set by the back end.
SLICE_VARIABLE = "TPU_NB_SLICE"
HOST_IN_SLICE_VARIABLE = "TPU_NB_HOST_IN_SLICE"
ATTEMPT_VARIABLE = "TPU_NB_ATTEMPT"
ADDRESS_VARIABLE = "TPU_NB_ADDRESS"  # this host's own
LOOPBACK = "127.0.0.1"  # which is that of hosts that share a machine

# Set by the worker.
HOST_VARIABLE = "TPU_NB_HOST"
HOSTS_VARIABLE = "TPU_NB_HOSTS"
MEMBER_VARIABLE = "TPU_NB_MEMBER"  # the hub's number for this executor: its host or, with PyTorch, its rank
FRAMEWORK_VARIABLE = "TPU_NB_FRAMEWORK"
COORDINATOR_VARIABLE = "TPU_NB_COORDINATOR"
COMPILED_VARIABLE = "TPU_NB_COMPILED"  # the folder in which a host keeps what it has compiled
STORAGE_VARIABLE = "TPU_NB_STORAGE"  # for `host.storage`
SLICES_VARIABLE = "TPU_NB_SLICES"  # for `host.mesh`
REPORTS_VARIABLE = "TPU_NB_REPORTS"  # the pipe that `host.report` writes to
INSTALLS_VARIABLE = "TPU_NB_INSTALLS"  # the file in which a `!` line's pips note their calls
WITNESS_VARIABLE = "TPU_NB_WITNESS"  # for a command's Pythons: the working folder, and the executor's socket
SUPERVISOR_VARIABLE = "TPU_NB_SUPERVISOR"  # the process that a preemption sends SIGTERM to
EXECUTOR_VARIABLE = "TPU_NB_EXECUTOR"  # a mark that all of an executor's processes inherit
HUB_VARIABLE = "TPU_NB_HUB"  # host 0's address, where it has no name to put in the config
