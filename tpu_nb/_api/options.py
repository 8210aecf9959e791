"""The keywords of `cluster.slice` and `cluster.provision`, and their checks."""

from __future__ import annotations

import contextlib
import difflib
import numbers
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from tpu_nb._hardware import Shape
from tpu_nb._manifests.network import MORE_NICS, NETWORKS, POD
from tpu_nb._model.capacity import parse_capacities
from tpu_nb._model.spec import Manifest, PoolRequest
from tpu_nb._model.volumes import parse_mounts, parse_volume
from tpu_nb._protocol.members import FRAMEWORKS
from tpu_nb._protocol.wording import a_or_an
from tpu_nb.errors import TpuError

IDLE_TIMEOUT = 30 * 60
ORPHAN_TIMEOUT = {False: 2 * 3600, True: 24 * 3600}  # by whether the job is named
STALL_AFTER = 120
_LONGEST_VARIABLE = 128 << 10
_LABEL = r"[a-z0-9]([-a-z0-9.]{0,61}[a-z0-9])?"


class Options(TypedDict, total=False):
    capacity: str | Sequence[str] | None
    image: str | None
    pip: str | os.PathLike[str] | Sequence[str] | None
    env: Mapping[str, str | int | float | os.PathLike[str]] | None
    workdir: str | os.PathLike[str] | None
    include: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
    storage: str | os.PathLike[str] | None
    mounts: Mapping[str, str | os.PathLike[str]] | None
    service_account: str | None
    queue: str | None
    priority: str | None
    network: str | None
    dynamic_slicing: bool | None
    idle_timeout: float
    orphan_timeout: float
    stall_after: float
    time_limit: float | None
    end_hangs: bool
    price: float | None
    init_jax: bool
    framework: str
    patch: Callable[[Manifest], Manifest | None] | None


class ProvisionOptions(Options, total=False):
    scale_to_zero: bool
    move_back: bool
    boot_disk: str | None


class OptionError(TpuError, TypeError):
    """A keyword that does not exist is a TypeError everywhere else in Python."""


def check_keywords(options: Mapping[str, object], kind: type = Options) -> None:
    for name in options.keys() - kind.__annotations__.keys():
        if name in Options.__annotations__:
            raise OptionError(f"{name} is an option of the slice. Give it to cluster.slice instead.")
        if name in (*ProvisionOptions.__annotations__, "zone"):
            raise OptionError(f"{name} is about creating node pools. Give it to cluster.provision instead.")
        close = difflib.get_close_matches(name, [*kind.__annotations__, "name", "num_slices"], 1)
        advice = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(kind.__annotations__)}."
        raise OptionError(f"There is no option {name!r}. {advice}")


def pool_request(
    shape: Shape, num_slices: int, zone: object, options: Mapping[str, Any], of_pools: bool = True
) -> PoolRequest:
    capacity = parse_capacities(options.get("capacity"))
    kinds = {it.kind for it in capacity}
    scale_to_zero, move_back = _switch(options, "scale_to_zero", True), _switch(options, "move_back", False)
    if "flex-start" in kinds and shape.generation in ("v3", "v4"):
        raise TpuError(f'There is no flex-start on {shape.generation}. Use "spot" or "on-demand", or a newer TPU.')
    if of_pools and not scale_to_zero and ("flex-start" in kinds or len(capacity) > 1):
        raise TpuError("With flex-start or a list of capacities, nodes come only for a job. Leave out scale_to_zero.")
    if move_back and len(capacity) < 2:
        raise TpuError('move_back needs a list to move up, such as capacity=["reservation:NAME", "spot"].')
    zone = _matching("zone", zone, r"[a-z]+-[a-z]+\d+-[a-z0-9]+", "us-west4-a")
    image = r"((projects/[-a-z0-9.:]+/)?global/images/)?[a-z][-a-z0-9]*"
    disk = _matching("boot_disk", options.get("boot_disk"), image, "my-disk-image")
    disk = f"global/images/{disk}" if disk and "/" not in disk else disk
    network = _network(options, shape, len(capacity))
    dynamic = None if options.get("dynamic_slicing") is None else _switch(options, "dynamic_slicing", False)
    if dynamic and shape.generation != "tpu7x":
        raise TpuError(f"Only tpu7x has dynamic slicing, and this is {shape}. Leave out dynamic_slicing.")
    if dynamic and (len(capacity) > 1 or kinds - {"reservation"}):
        raise TpuError('Dynamic slicing needs one All Capacity reservation. Use capacity="reservation:NAME".')
    idle = check_seconds("idle_timeout", options.get("idle_timeout", IDLE_TIMEOUT))
    return PoolRequest(
        shape, num_slices, capacity, zone, scale_to_zero, move_back, disk, network, _queue(options), dynamic, idle
    )


def spec_fields(options: Options, named: bool) -> dict[str, Any]:
    """The options that a JobSpec takes, checked and with their defaults."""
    patch = options.get("patch")
    if patch is not None and not callable(patch):
        raise TpuError("patch must be a function that takes the list of Kubernetes objects and changes it.")
    storage, priority = options.get("storage"), _matching("priority", options.get("priority"), _LABEL, "high")
    if priority and not _queue(options):
        raise TpuError("priority orders the jobs in one of Kueue's queues. Give queue= too.")
    return {
        "image": _word("image", options.get("image")),
        "service_account": _word("service_account", options.get("service_account")),
        "queue": _queue(options),
        "priority": priority,
        "env": _variables(options.get("env") or {}),
        "storage": None if storage is None else parse_volume("storage", storage),
        "mounts": parse_mounts(options.get("mounts") or {}),
        "init_jax": _switch(options, "init_jax", True),
        "framework": _framework(options),
        "idle_timeout": check_seconds("idle_timeout", options.get("idle_timeout", IDLE_TIMEOUT)),
        "orphan_timeout": check_seconds("orphan_timeout", options.get("orphan_timeout", ORPHAN_TIMEOUT[named])),
        "stall_after": check_seconds("stall_after", options.get("stall_after", STALL_AFTER)),
        "time_limit": None if (limit := options.get("time_limit")) is None else check_seconds("time_limit", limit),
        "end_hangs": _switch(options, "end_hangs", True),
        "price": check_price(options.get("price")),
        "patch": patch,
    }


def working_folder(options: Options) -> Path | None:
    if (given := options.get("workdir", ".")) is None:
        return None
    if not isinstance(given, str | os.PathLike) or not (folder := Path(given).expanduser().resolve()).is_dir():
        raise TpuError(f"workdir={given!r} is not a folder. Name the one with your code, or pass None to send nothing.")
    return folder


def patterns(option: str, given: Any) -> list[str]:
    given = given or []
    listed = [given] if isinstance(given, str | os.PathLike) else given
    if not isinstance(listed, list | tuple) or not all(isinstance(it, str | os.PathLike) for it in listed):
        raise TpuError(f'{option} must be a list of paths or patterns, such as ["data/*.npy"], not {given!r}.')
    return [text for it in listed if (text := str(it).strip())]


@contextlib.contextmanager
def in_current_folder() -> Iterator[None]:
    """For reading options whose paths may be relative."""
    try:
        yield
    except FileNotFoundError:
        if os.path.isdir(os.curdir) and os.stat(os.curdir).st_nlink:
            raise
        raise TpuError(
            "The notebook's current folder has been deleted. Change to one that exists: %cd FOLDER"
        ) from None


def check_seconds(name: str, value: object, *, zero: bool = False) -> float:
    seconds = float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else -1
    if not (seconds > 0 or (zero and seconds == 0)):
        raise TpuError(f"{name} must be a number of seconds above 0, such as 600, not {value!r}.")
    return min(seconds, 1e9)


def check_price(price: object) -> float | None:
    if price is None:
        return None
    if isinstance(price, bool) or not isinstance(price, numbers.Real) or not 0 <= float(price) < 1e6:
        raise TpuError(f"price must be the US dollars that a chip-hour costs you, such as 0.58, not {price!r}.")
    return float(price)


def check_timeout(timeout: object) -> float | None:
    return None if timeout is None else check_seconds("timeout", timeout, zero=True)


def _framework(options: Mapping[str, Any]) -> str:
    given = options.get("framework", "jax")
    name = re.sub(r"[-/ ]", "_", str(given).strip().lower()).replace("pytorch", "torch")
    if name not in FRAMEWORKS:
        raise TpuError(
            f"framework must be one of {', '.join(map(repr, FRAMEWORKS))}, not {given!r}. For any other, such as "
            'TensorFlow, pass init_jax=False and submit a command: submit(["python", "train.py"])'
        )
    if name != "jax" and not _switch(options, "init_jax", True):
        raise TpuError(f"init_jax=False means that no framework is joined. With framework={name!r}, leave it out.")
    return name


def _queue(options: Mapping[str, Any]) -> str | None:
    return _matching("queue", options.get("queue"), _LABEL, "research")


def _network(options: Mapping[str, Any], shape: Shape, capacities: int) -> str | None:
    if (given := options.get("network")) is None:
        return POD if options.get("service_account") else None
    if (network := str(given).strip().lower()) not in NETWORKS:
        raise TpuError(f"network must be one of {', '.join(map(repr, NETWORKS))}, not {given!r}.")
    if network in MORE_NICS and (shape.generation, shape.chips_per_host) != ("v6e", 4):
        raise TpuError(f'network={network!r} needs v6e hosts of 4 chips, and this is {shape}. Use "host" or "pod".')
    if network in MORE_NICS and capacities > 1:
        raise TpuError(
            f"network={network!r} needs pools with more NICs, which a list of capacities cannot make. Give one."
        )
    return network


def _switch(options: Mapping[str, object], name: str, default: bool) -> bool:
    if (value := options.get(name, default)) not in (True, False):
        raise TpuError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _matching(name: str, value: object, pattern: str, example: str) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str) or len(value) > 300 or not re.fullmatch(pattern, value.strip().lower()):
        raise TpuError(f"{name} must be a name such as {example!r}, not {value!r}.")
    return value.strip().lower()


def _word(name: str, value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str) or len(value.split()) != 1:
        raise TpuError(f"{name} must be a name with no spaces in it, not {value!r}.")
    return value.strip()


def _variables(env: object) -> dict[str, str]:
    if not isinstance(env, Mapping):
        raise TpuError(f'env must be a dict, such as {{"NAME": "value"}}, not {a_or_an(type(env).__name__)}.')
    variables = {}
    for name, value in env.items():
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name.strip()):
            shown = str(name).partition("=")[0]  # what follows may be a secret
            raise TpuError(f"{shown!r} in env is not the name of a variable. Use letters, digits and underscores.")
        if not isinstance(value, str | numbers.Real | os.PathLike) or "\0" in str(value):
            raise TpuError(f"env[{name!r}] must be text with no NUL in it, not {a_or_an(type(value).__name__)}.")
        if len(os.fsencode(f"{name}={value}")) >= _LONGEST_VARIABLE:
            raise TpuError(
                f"env[{name!r}] is too long: Linux allows a variable 128 KiB. Send it as a file, or with push."
            )
        variables[name.strip()] = str(value)
    return variables
