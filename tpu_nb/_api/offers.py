"""`offers`: where a shape can be had, for how much, and whether a project has the quota."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from tpu_nb._hardware import Shape
from tpu_nb._hardware.prices import DATED, list_price
from tpu_nb._hardware.zones import ZONES, region_of
from tpu_nb._session.call import notice
from tpu_nb._views.table import MISSING, Cell, Marked, Shown, Table
from tpu_nb._views.usage import cost_text
from tpu_nb.errors import TpuError

_KINDS = {"v3": ("on-demand",), "v4": ("on-demand", "spot")}
_QUOTA_PAGE = "https://console.cloud.google.com/iam-admin/quotas"


@dataclass(frozen=True)
class Offer:
    """One way to get a shape.

    Attributes:
        zone: Where. A cluster there is made in its region, which is the name without its last part.
        capacity: `"on-demand"`, `"spot"` or `"flex-start"`, as `cluster.provision` takes it.
        price: Google's list price of a chip-hour, in US dollars. None if it is not known, as for Spot.
        quota: The chips of this kind that the project may have in that region. None if that is not known.
    """

    zone: str
    capacity: str
    price: float | None
    quota: float | None = None


class Offers(Shown, list[Offer]):
    """A list that displays as a table."""

    def __init__(self, shape: Shape, found: Iterable[Offer]) -> None:
        super().__init__(found)
        self._shape = shape

    def _table(self) -> Table:
        chips = self._shape.chips
        rows = [
            (it.zone, it.capacity, cost_text(it.price), cost_text(it.price and it.price * chips), _quota(it, chips))
            for it in self
        ]
        notes = [
            f"List prices of {DATED}. A dash is a price or a quota that is not known. Any zone may be out of stock."
        ]
        if any(it.quota is not None for it in self):
            notes.append("Quotas are in chips, and ▲ marks one that is too small.")
        return Table(
            f"{self._shape}: {chips:,} chips", ("Zone", "Capacity", "A chip-hour", "An hour", "Quota"), rows, notes
        )


def offers(shape: str | Shape, *, project: str | None = None) -> list[Offer]:
    """The zones and kinds of capacity that a shape comes in, with list prices. It needs no account.

    Args:
        shape: Such as `"v5e-16"`.
        project: Adds this project's quota, with your Google credentials.

    Example:
        >>> tpu_nb.offers("v5e-16", project="my-project")
    """
    parsed = Shape.parse(shape)
    quotas = None
    if project is not None:
        from tpu_nb._backends.gke.quota import Quotas
        from tpu_nb._backends.google import Google

        if not re.fullmatch(r"[a-z0-9][-a-z0-9.:]*", name := str(project).strip().lower()):
            raise TpuError(f'project must be a project\'s ID, such as "my-project", not {project!r}.')
        quotas = Quotas(Google(name, None), parsed)
    found = [
        Offer(
            zone,
            kind,
            price.dollars if (price := list_price(parsed, kind, zone)) else None,
            quotas.chips(region_of(zone), kind) if quotas else None,
        )
        for zone in ZONES[parsed.generation]
        for kind in _KINDS.get(parsed.generation, ("on-demand", "spot", "flex-start"))
    ]
    known = [it.quota for it in found if it.quota is not None]
    if quotas and quotas.trouble:
        notice(f"Some quotas could not be read. {quotas.trouble}")
    if known and max(known) < parsed.chips:
        notice(f"No quota that was read allows {parsed.chips:,} chips. You can still try, or ask at {_QUOTA_PAGE}")
    return Offers(parsed, found)


def _quota(offer: Offer, chips: int) -> Cell:
    if offer.quota is None:
        return MISSING
    return Marked("good" if offer.quota >= chips else "warn", f"{offer.quota:,.0f}".replace("inf", "no limit"))
