"""How many chips of a kind a project may have in a region."""

from __future__ import annotations

import functools

from tpu_nb._backends.google import Google, GoogleError, Json
from tpu_nb._backends.kubernetes.waits import QUOTA_ADVICE
from tpu_nb._hardware import Shape
from tpu_nb._model.capacity import Capacity
from tpu_nb._model.spec import PoolRequest

_FAMILY = "TPUS-PER-TPU-FAMILY"
# By generation: the names of the on-demand and the preemptible quota. Spot and flex-start draw on the second.
_NAMES = {
    "tpu7x": (_FAMILY, "PREEMPTIBLE-TPU7X"),
    "v6e": (_FAMILY, "PREEMPTIBLE-TPU-V6E"),
    "v5p": ("TPU-V5P", "PREEMPTIBLE-TPU-V5P"),
    "v5e": ("TPU-LITE-PODSLICE-V5", "PREEMPTIBLE-TPU-LITE-PODSLICE-V5"),
    "v4": ("TPU-PODSLICE-V4", "PREEMPTIBLE-TPU-PODSLICE-V4"),
    "v3": (_FAMILY, ""),
}
_FAMILIES = {"tpu7x": "tpu7x", "v6e": "CT6E", "v3": "CT3P"}


def shortfall(google: Google, region: str, request: PoolRequest, capacity: Capacity) -> list[str]:
    """A warning, if the quota is known to be too small. It may be wrong, so nothing is refused for it."""
    wanted = request.shape.chips * request.num_slices
    limit = None if capacity.name else Quotas(google, request.shape).chips(region, capacity.kind)
    if limit is None or limit >= wanted:
        return []
    return [
        f"The project's {capacity} quota in {region} is {limit:,.0f} chips, and this needs {wanted:,}. {QUOTA_ADVICE}."
    ]


class Quotas:
    def __init__(self, google: Google, shape: Shape) -> None:
        self.trouble = ""  # why some could not be read
        self._google, self._generation = google, shape.generation
        self._family = "CT3" if shape.generation == "v3" and shape.hosts == 1 else _FAMILIES.get(shape.generation)
        self._find = functools.cache(self._find_now)

    def chips(self, region: str, capacity: str) -> float | None:
        """None if Google does not say."""
        if not (name := _NAMES[self._generation][capacity != "on-demand"]):
            return None
        project = f"projects/{self._google.project}"
        if self._generation in ("v4", "v5e"):  # the only ones that Compute Engine itself knows
            quotas = self._find("compute", f"{project}/regions/{region}").get("quotas", ())
            for quota in (it for it in quotas if it["metric"] == name.replace("-", "_")):
                return float(quota.get("limit", 0))
            return None
        infos = f"{project}/locations/global/services/compute.googleapis.com/quotaInfos"
        wanted = {"region": region, "tpu_family": self._family}
        fitting = [
            it
            for it in self._find("cloudquotas", f"{infos}/{name}-per-project-region").get("dimensionsInfos", ())
            if it.get("dimensions", {}).items() <= wanted.items() and region in it.get("applicableLocations", [region])
        ]
        if not fitting:
            return None
        value = int(max(fitting, key=lambda it: len(it.get("dimensions", ()))).get("details", {}).get("value", 0))
        return float("inf") if value < 0 else value

    def _find_now(self, service: str, path: str) -> Json:
        try:
            return self._google.find(service, path) or {}
        except GoogleError as error:
            self.trouble = self.trouble or " ".join(str(error).split())
            return {}
