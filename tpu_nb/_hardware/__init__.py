"""What TPU slices exist and how they are wired. Pure, and needs only the standard library."""

from tpu_nb._hardware.shape import (
    Shape,
    check_multislice,
    ray_pod_type,
    shape_from_labels,
    shape_of_machine,
    slices_label,
    topology_label,
)

__all__ = [
    "Shape",
    "check_multislice",
    "ray_pod_type",
    "shape_from_labels",
    "shape_of_machine",
    "slices_label",
    "topology_label",
]
