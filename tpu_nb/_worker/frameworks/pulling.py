"""A host's answer to `pull`. The notebook puts global arrays together from every host's shards."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tpu_nb._protocol import facts, messages, wire
from tpu_nb._worker import classes
from tpu_nb._worker.units import size_text
from tpu_nb._worker.values import Packer, TravelError, array_reference


class Found(NamedTuple):
    about: facts.Array
    size: int  # of the whole, in bytes
    shards: Callable[[], tuple[facts.Array, list[wire.Buffer]]]  # `about` with this host's shards, and their data


class ShardPacker(Packer):
    """A framework's subclass calls `refer` for each of its arrays."""

    def __init__(self, pytrees: classes.Pytrees, paths: dict[int, str], each: bool) -> None:
        super().__init__(pytrees)
        self.paths, self.each = paths, each
        self.arrays: list[Found] = []
        self.left_out: dict[str, str] = {}  # globals that could not go, each with a function that names it
        self._pathless: set[object] = set()

    def fresh(self) -> Packer:
        return type(self)(self._pytrees, self.paths, self.each)

    def refer(self, array: Any, found: Found) -> Any:
        about = found.about
        if id(array) not in self.paths:  # hosts can match these only by their shapes
            about["path"] = f"{self.name} (an array of {about['dtype']}{list(about['shape'])})"
            if about["global"] and about["path"] in self._pathless:
                raise TravelError(
                    f"`{self.name}` holds sharded arrays of one shape in places that have no name, so the hosts' parts "
                    "cannot be matched. Pull the arrays themselves, in a dict."
                )
            self._pathless.add(about["path"] if about["global"] else None)
        self.arrays.append(found)
        return array_reference, (len(self.arrays) - 1,)


def answer(
    request: messages.Pull, values: Mapping[str, Any], packer: ShardPacker, leads: bool, hosts: int
) -> tuple[messages.Pulled, list[wire.Buffer]]:
    """A host that `leads` sends the values themselves. Any other sends only its shards of global arrays."""
    description, pickled = packer.pack(values, "the host")
    own = sum(map(len, pickled)) + sum(it.size for it in packer.arrays if not it.about["global"])
    size = own * (hosts if request["each"] else 1) + sum(it.size for it in packer.arrays if it.about["global"])
    if size > request["limit"]:
        names = ", ".join(f"`{name}`" for name in values)
        raise TravelError(
            f"{names} comes to {size_text(size)}, and the limit is {size_text(request['limit'])}. {request['advice']}"
        )
    arrays: list[facts.Array] = []
    shards: list[wire.Buffer] = []
    for found in packer.arrays:
        if leads or found.about["global"]:
            described, buffers = found.shards()
            arrays.append(described)
            # A loop that goes on would donate or change the memory that these are views of.
            shards += map(bytes, buffers) if "held" in request else buffers
    pulled: messages.Pulled = {"values": description, "arrays": arrays, "left_out": packer.left_out}
    if request.get("held") is False:
        pulled["moving"] = True
    pickled = list(map(bytes, pickled)) if "held" in request else pickled
    return pulled, [*shards, *(pickled if leads else ())]
