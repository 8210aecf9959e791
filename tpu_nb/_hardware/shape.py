"""`Shape`: one TPU slice that GKE offers."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tpu_nb._hardware.generations import BY_ACCELERATOR, GENERATIONS, Generation
from tpu_nb._hardware.names import canonical_name, check_topology, join_sides, read_name
from tpu_nb.errors import ShapeError


@dataclass(frozen=True, repr=False)
class Shape:
    """The generation, topology and hosts of one TPU slice. Make one with `Shape.parse`.

    Two shapes are equal when they mean the same slice, however they were written.

    Attributes:
        generation: `"v3"`, `"v4"`, `"v5e"`, `"v5p"`, `"v6e"` or `"tpu7x"`.
        topology: The chips along each axis, such as `(4, 4)`.
        chips_per_host: The chips in each VM.
    """

    generation: str
    topology: tuple[int, ...]
    chips_per_host: int

    @classmethod
    def parse(cls, text: str | Shape, *, chips_per_host: int | None = None) -> Shape:
        """Read a shape from its short name or its topology, in any letter case.

        Args:
            text: Such as `"v5e-16"`, `"v5litepod-16"`, `"v5p-4x4x8"` or `"tpu7x-128"`. A Shape is returned as it is.
            chips_per_host: 8 makes a 2x4 on v5e or v6e one host instead of two.

        Raises:
            ShapeError: GKE offers no such slice. The message lists the nearest ones.

        Example:
            >>> shape = Shape.parse("v4-32")
            >>> shape.topology, shape.chips, shape.hosts
            ((2, 2, 4), 16, 4)
        """
        if isinstance(text, Shape):
            return text if chips_per_host is None else cls(text.generation, text.topology, chips_per_host)
        generation, topology = read_name(text)
        if chips_per_host is None:
            chips_per_host = generation.host_sizes(topology)[0]
        return cls(generation.name, topology, chips_per_host)

    def __post_init__(self) -> None:
        # Checked here so that `dataclasses.replace` cannot make a shape that does not exist.
        if self.generation not in GENERATIONS:
            raise ShapeError(f"The generations are {', '.join(GENERATIONS)}. Make a Shape with Shape.parse.")
        if not isinstance(self.topology, tuple) or not all(map(_is_int, self.topology)):
            raise ShapeError("A topology is a tuple of whole numbers. Make a Shape with Shape.parse.")
        check_topology(self._facts, self.topology)
        sizes = self._facts.host_sizes(self.topology)
        if not _is_int(self.chips_per_host) or self.chips_per_host not in sizes:
            message = (
                f"{self} comes with chips_per_host={' or '.join(map(str, sizes))}, not {_brief(self.chips_per_host)}."
            )
            if self.chips_per_host == 8:
                message += " Only v5e-8 and v6e-8 come as a host with 8 chips."
            raise ShapeError(message)

    @property
    def chips(self) -> int:
        """The chips in the slice."""
        return math.prod(self.topology)

    @property
    def hosts(self) -> int:
        """The VMs in the slice."""
        return self.chips // self.chips_per_host

    @property
    def devices(self) -> int:
        """What `jax.device_count()` gives on one slice: two for each chip on v3 and tpu7x, else one."""
        return self.chips * self._facts.devices_per_chip

    @property
    def machine_type(self) -> str:
        """The Compute Engine machine type of each host."""
        return f"{self._offer[1]}-{self.chips_per_host}t"

    @property
    def accelerator(self) -> str:
        """The value of the node label `cloud.google.com/gke-tpu-accelerator`."""
        return self._offer[0]

    @property
    def wraps(self) -> tuple[bool, ...]:
        """For each axis, whether a link joins its last chip back to its first."""
        return self._facts.wraps(self.topology)

    @property
    def _facts(self) -> Generation:
        return GENERATIONS[self.generation]

    @property
    def _offer(self) -> tuple[str, str]:
        if self.hosts == 1 and self._facts.single_host:
            return self._facts.single_host
        return self._facts.accelerator, self._facts.machine_family

    def __str__(self) -> str:
        return canonical_name(self._facts, self.topology)

    def __repr__(self) -> str:
        return (
            f"<Shape {self}: topology={join_sides(self.topology)}, chips={self.chips}, "
            f"hosts={self.hosts}, chips_per_host={self.chips_per_host}>"
        )

    def _repr_html_(self) -> str:
        from tpu_nb._views.topology import TopologySnapshot, topology_html

        return topology_html(TopologySnapshot(self))


def slices_label(shape: Shape, num_slices: int) -> str:
    return f"{num_slices} × {shape}" if num_slices > 1 else str(shape)


def topology_label(shape: Shape) -> str:
    """The value of the node label `cloud.google.com/gke-tpu-topology`, such as `"4x4"`."""
    return join_sides(shape.topology)


def ray_pod_type(shape: Shape) -> str:
    """Ray's name for it, such as `"v5litepod-8"`."""
    generation = {"v5e": "v5litepod", "tpu7x": "v7x"}.get(shape.generation, shape.generation)
    return f"{generation}-{shape.chips * (1 if shape.generation in ('v5e', 'v6e') else 2)}"


def shape_from_labels(accelerator: str, topology: str, chips_per_host: int) -> Shape | None:
    """The shape of the slice that a node belongs to, or None if we do not know its labels.

    The shape gives back exactly these labels, so a selector built from it matches the node.
    """
    generation = BY_ACCELERATOR.get(accelerator)
    if generation is None:
        return None
    try:
        shape = Shape.parse(f"{generation.name}-{topology}", chips_per_host=chips_per_host)
    except ShapeError:
        return None
    return shape if (shape.accelerator, topology_label(shape)) == (accelerator, topology) else None


def shape_of_machine(machine_type: str, topology: str | None) -> Shape | None:
    """The shape of a node pool. A single-host pool may state no topology."""
    chips = machine_type.rpartition("-")[2].removesuffix("t")
    for accelerator, generation in BY_ACCELERATOR.items() if chips.isdecimal() else ():
        alone = (join_sides(sides) for sides in generation.small if math.prod(sides) == int(chips))
        shape = shape_from_labels(accelerator, topology or next(alone, ""), int(chips))
        if shape and shape.machine_type == machine_type:
            return shape
    return None


def check_multislice(shape: Shape, num_slices: int) -> None:
    """Raise ShapeError, with the cure, unless this many slices of this shape can work together."""
    if not _is_int(num_slices) or num_slices < 1:
        raise ShapeError(f"num_slices is a whole number from 1 up, not {_brief(num_slices)}.")
    if num_slices == 1:
        return
    generation = GENERATIONS[shape.generation]
    if not generation.multislice:
        others = ", ".join(other.name for other in GENERATIONS.values() if other.multislice)
        raise ShapeError(
            f"GKE has no Multislice on {generation.name}. Use one larger slice with num_slices=1, or one of {others}."
        )
    if shape.hosts == 1:
        sides = next(sides for sides in generation.small if math.prod(sides) > generation.host_sizes(sides)[0])
        cure = canonical_name(generation, sides)
        if sides == shape.topology:
            cure += " with chips_per_host=4"
        raise ShapeError(
            f"Multislice needs slices of several hosts, and this {shape} has one. "
            f"Use {cure} or a larger shape, or num_slices=1."
        )


def _is_int(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _brief(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 64:  # Python refuses to print the very largest
        return "a number that large"
    text = repr(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
