"""Which slices a set of machines makes up, and which machine is which host. Pure."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tpu_nb._hardware import Shape, check_multislice, slices_label
from tpu_nb._hardware.generations import GENERATIONS, topologies
from tpu_nb._keeper.survey import Facts
from tpu_nb._protocol.wording import counted
from tpu_nb._worker.units import listed
from tpu_nb.errors import ShapeError, SliceUnavailable

_MOST_SLICES = 256


@dataclass(frozen=True)
class Layout:
    order: tuple[int, ...]  # the machines' places in the list that was given, by host
    shape: Shape | None = None  # None for machines with no chips
    num_slices: int = 1

    def whole(self) -> tuple[Shape, int]:
        """Machines with no chips simulate v5e, in as few slices as there can be."""
        if self.shape:
            return self.shape, self.num_slices
        hosts = len(self.order)
        for count in (it for it in range(1, _MOST_SLICES + 1) if hosts % it == 0):
            with contextlib.suppress(ShapeError):
                check_multislice(shape := Shape.parse(f"v5e-{4 * hosts // count}"), count)
                return shape, count
        raise SliceUnavailable(f"No slice has {hosts} hosts. List one machine, or an even number.")

    def check_fit(self, shape: Shape, num_slices: int, target: str) -> None:
        hosts = shape.hosts * num_slices
        if (shape, num_slices) == (self.shape, self.num_slices) or (not self.shape and hosts == len(self.order)):
            return
        there, count = self.whole()
        has = f"has {counted(len(self.order), 'machine')} with no chips, to simulate any shape of as many hosts"
        raise SliceUnavailable(
            f"{slices_label(shape, num_slices)} has {_hosts_text(shape, num_slices)}, but {target} "
            f"{f'is {slices_label(there, count)}: {_hosts_text(there, count)}' if self.shape else has}. "
            f'Use cluster.slice("{there}"{f", {count}" if count > 1 else ""}), or give no shape.'
        )


def layout_of(names: Sequence[str], facts: Sequence[Facts]) -> Layout:
    for identity, count in Counter(it["identity"] for it in facts).items():
        if count > 1:
            twins = " and ".join(name for name, it in zip(names, facts, strict=True) if it["identity"] == identity)
            raise SliceUnavailable(f"{twins} are the same machine. List each once.")
    if any(it["chips"] != facts[0]["chips"] or len(it["chips"]) > 1 for it in facts):
        kinds = {_chips_text(it["chips"]): name for name, it in zip(names[::-1], facts[::-1], strict=True)}
        found = ", and ".join(f"{name} has {chips}" for chips, name in reversed(kinds.items()))
        raise SliceUnavailable(f"The machines of a slice are all alike, but {found}. List those of one slice.")
    if not facts[0]["chips"]:
        return Layout(tuple(range(len(facts))))
    slices: dict[str, list[int]] = {}
    for place, it in enumerate(facts):
        slices.setdefault(it["peers"], []).append(place)
    groups = sorted(slices.values(), key=lambda places: _number(facts[places[0]], "MEGASCALE_SLICE_ID"))
    shapes = [_shape_of(names, facts, places) for places in groups]
    wanted = _number(facts[0], "MEGASCALE_NUM_SLICES")
    if len(set(shapes)) > 1 or wanted > len(groups) == 1:
        found = f"one of {wanted} that were made as a Multislice" if len(groups) == 1 else listed(map(str, shapes))
        raise SliceUnavailable(f"These machines' slices are {found}. List all hosts of one slice, or of equal ones.")
    check_multislice(shapes[0], len(groups))
    by_worker = (sorted(places, key=lambda place: _number(facts[place], "WORKER_ID")) for places in groups)
    return Layout(tuple(place for places in by_worker for place in places), shapes[0], len(groups))


def first_of(facts: Mapping[int, Facts]) -> int | None:
    """The place of host 0, if it is among these, which are not all the machines."""
    if any(it["peers"] for it in facts.values()):
        numbers = ("WORKER_ID", "MEGASCALE_SLICE_ID")
        return next((place for place, it in facts.items() if not any(_number(it, name) for name in numbers)), None)
    return 0 if 0 in facts else None


def _shape_of(names: Sequence[str], facts: Sequence[Facts], places: list[int]) -> Shape:
    name, first = names[places[0]], facts[places[0]]
    [(generation, chips)] = first["chips"].items()
    if generation not in GENERATIONS:
        raise SliceUnavailable(f"{name} has TPU {generation}, and tpu_nb knows only {', '.join(GENERATIONS)}.")
    shape = _as_stated(first["tpu"], generation, chips)
    if not shape:  # as in Colab, whose variables claim more chips than there are
        sides = next((it for it in topologies(GENERATIONS[generation]) if math.prod(it) == chips * len(places)), ())
        try:
            return Shape(generation, sides, chips)
        except ShapeError:
            found = f"{counted(len(places), 'machine')} with {_chips_text(first['chips'])} each"
            raise SliceUnavailable(f"No slice is made of {found}. List all hosts of one.") from None
    if missing := set(range(shape.hosts)) - {_number(facts[place], "WORKER_ID") for place in places}:
        peers = [entry.rpartition(":")[2] for entry in first["peers"].split(",")]
        lacking = [f"worker {n} ({peers[n]})" if n < len(peers) else f"worker {n}" for n in sorted(missing)[:8]]
        raise SliceUnavailable(
            f"{name} is one of the {shape.hosts} hosts of a {shape}, which works only whole. Missing: "
            f'{", ".join(lacking)}{" and more" if len(missing) > 8 else ""}. Name them all in "ssh://...", or use "tpu://...".'
        )
    return shape


def _as_stated(tpu: Mapping[str, str], generation: str, chips: int) -> Shape | None:
    for size in (tpu.get("TOPOLOGY"), tpu.get("ACCELERATOR_TYPE", "").rpartition("-")[2]):
        with contextlib.suppress(ShapeError):
            return Shape.parse(f"{generation}-{size}", chips_per_host=chips)
    return None


def _number(facts: Facts, name: str) -> int:
    text = facts["tpu"].get(name, "")
    return int(text) if text.isdecimal() else 0


def _chips_text(chips: Mapping[str, int]) -> str:
    return " and ".join(counted(count, f"{generation} chip") for generation, count in chips.items()) or "no chips"


def _hosts_text(shape: Shape, num_slices: int) -> str:
    return f"{counted(shape.hosts * num_slices, 'host')} of {counted(shape.chips_per_host, 'chip')}"
