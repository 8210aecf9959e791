"""Making and removing queued resources. One that is left in any state holds quota, so none is."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from tpu_nb._backends.base import Progress
from tpu_nb._backends.tpu_vms import permissions
from tpu_nb._backends.tpu_vms.access import Access, SliceGone
from tpu_nb._backends.tpu_vms.api import TpuApi, refusal
from tpu_nb._backends.tpu_vms.groups import Group, short_name
from tpu_nb._backends.tpu_vms.vms import Vms
from tpu_nb._keeper import idle
from tpu_nb._model.capacity import ON_DEMAND
from tpu_nb._model.spec import PoolRequest
from tpu_nb._plans import Plan, Resource, tpu_vms
from tpu_nb._plans.tpu_vms import QUEUED_RESOURCE, Order
from tpu_nb._transport.stream import Unreachable
from tpu_nb._worker.units import duration_text
from tpu_nb.errors import SliceUnavailable, TpuError

LONGEST_PAUSE = 5.0
BOOT_PATIENCE = 300.0  # from when Google says that it is ready


class Provisioner:
    def __init__(self, api: TpuApi, access: Access, vms_of: Callable[[Group], Vms]) -> None:
        self._api, self._access, self._vms_of = api, access, vms_of
        self._pause = 0.05

    def plan(self, request: PoolRequest) -> Plan:
        groups, [order, *others] = self._api.groups(), self._orders(request)
        resources = [
            Resource(QUEUED_RESOURCE, it.name, "delete", f"{it.state}, and holds quota") for it in _dead(groups)
        ]
        if found := _usable(groups, request):
            resources.append(Resource(QUEUED_RESOURCE if found.queued else "TPU VM", found.name, "keep", found.state))
            return tpu_vms.TpuVmPlan(order, resources, [])
        resources.append(Resource(QUEUED_RESOURCE, order.name, "create", str(order.capacity)))
        wait = duration_text(tpu_vms.FALLBACK_WAIT)
        fallbacks = [f"If that is not had in {wait}: {it.price}" for it in others]
        return tpu_vms.TpuVmPlan(order, resources, [order.price, *fallbacks, tpu_vms.fate(request)])

    def provision(self, request: PoolRequest, progress: Progress) -> str:
        orders, said = self._orders(request), list[str]()
        progress("Asking Google which slices there are")
        while True:
            for dead in _dead(self._api.groups()):
                self._remove(dead, progress)
                said.append(f"Removed {dead.name}, which was {dead.state}.")
            found = _usable(self._api.groups(), request)
            with self._cost_told_if_interrupted(found):
                group = self._await(found.name, progress) if found else self._create(orders, progress)
            # Google learns of a preemption after the VMs do.
            with contextlib.suppress(SliceGone), self._cost_told_if_interrupted(group):
                said.append(f"{group.name} was there, as {group.capacity}." if found else f"Created {group.name}.")
                said += self._settle(group, request) if found else []
                vms = self._reach(group, progress)
                said += [permissions.warning(self._api, vms)] if group.is_ours and request.scale_to_zero else []
                return " ".join(filter(None, said))
            said.pop()
            self._sleep()

    def remove(self, groups: list[Group], progress: Progress) -> None:
        for group in groups:
            self._api.delete(group)  # all at once, since each takes minutes
        for group in groups:
            self._remove(group, progress)

    def _orders(self, request: PoolRequest) -> list[Order]:
        api, (*first, last) = self._api, request.capacity or [ON_DEMAND]
        if request.zone not in (None, api.zone):
            raise TpuError(
                f'This cluster is the zone {api.zone}. For another, connect to "tpu://{api.project}/{request.zone}".'
            )
        tpu_vms.check_offered(request.shape, request.num_slices)
        patient = Order(api.project, api.zone, api.url, request, last)
        return [*(Order(api.project, api.zone, api.url, request, it, tpu_vms.FALLBACK_WAIT) for it in first), patient]

    def _create(self, orders: list[Order], progress: Progress) -> Group:
        permissions.require(self._api, orders[0].request.scale_to_zero)
        for order in orders:
            if old := self._find(order.name):
                if not old.is_ours or old.state != "deleting":
                    raise SliceUnavailable(f"{old} has the name that tpu_nb needs. Delete it, or use it as it is.")
                self._remove(old, progress)
            print(order.price, tpu_vms.fate(order.request), flush=True)
            try:
                with self._withdrawn_if_interrupted(order.name):
                    self._api.create(order, self._access.first_metadata())
                    return self._await(order.name, progress)
            except SliceUnavailable as error:
                if failed := _dead([*filter(None, [self._find(order.name)])]):
                    self.remove(failed, progress)
                if order is orders[-1]:
                    raise
                print(str(error).partition("\n")[0], flush=True)
        raise AssertionError

    def _await(self, name: str, progress: Progress) -> Group:
        while True:
            with contextlib.suppress(Unreachable):  # a wait of hours must outlast a hiccup
                if not (group := self._find(name)):
                    raise SliceUnavailable(f"{name} was deleted before it was ready. Run provision again.")
                if group.state == "ready":
                    return group
                if not group.is_coming:
                    if group.is_ours and group.is_dead:
                        self._remove(group, progress)
                    raise refusal(name, group.failure or f"it is {group.state}, as when there is no capacity")
                queued = " Google has no capacity yet, and nothing is billed until it has." * ("waiting" in group.state)
                progress(f"{name} is {group.state}.{queued}")
            self._sleep()

    def _reach(self, group: Group, progress: Progress) -> Vms:
        vms, deadline = self._vms_of(group), time.monotonic() + BOOT_PATIENCE
        progress(f"Logging in to the VMs of {group.name}")
        self._access.key_given = max(self._access.key_given, time.monotonic())  # one that came with the request, too
        while True:
            try:
                vms.first.hang_up()  # so that Google is asked whether it is still there
                vms.enter(everywhere=True)
                vms.enter(everywhere=False)
                return vms
            except SliceGone:
                raise
            except TpuError as error:
                if not isinstance(error, Unreachable) or time.monotonic() > deadline:
                    end = f"To remove it: {self._delete_command(group)}" if group.is_ours else ""
                    raise SliceUnavailable(f"{error}\n{group.name} is up, and is billed. {end}".strip()) from None
                progress(f"Waiting for the VMs to boot. {str(error).splitlines()[0]}")
            self._sleep()

    def _settle(self, group: Group, request: PoolRequest) -> list[str]:
        """Makes one that was there end as this request says."""
        if not (group.is_ours and group.queued):
            return ["tpu_nb did not make it, so it never deletes it."]
        names = list(map(short_name, group.nodes))
        wanted = tpu_vms.idle_settings(request, self._api.url, short_name(group.queued), names)
        for node in group.nodes:
            metadata = node.get("metadata", {})
            if metadata.get(idle.ATTRIBUTE) != wanted.get(idle.ATTRIBUTE):
                others = {key: value for key, value in metadata.items() if key != idle.ATTRIBUTE}
                self._api.set_metadata(short_name(node), others | wanted)
        return [tpu_vms.fate(request)]

    @contextlib.contextmanager
    def _withdrawn_if_interrupted(self, name: str) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            if (group := self._find(name)) and group.is_ours:
                if self._api.delete(group):
                    print(f"Withdrew the request {name}.", flush=True)
                else:
                    print(f"Google cannot withdraw {name} while it is {group.state}. {_cost_of(group)}", flush=True)
            raise

    @contextlib.contextmanager
    def _cost_told_if_interrupted(self, group: Group | None) -> Iterator[None]:
        """Chips that may have taken hours to get are not given back for that."""
        try:
            yield
        except KeyboardInterrupt:
            if group and group.is_ours:
                print(f"{group.name} is left as it is, {group.state}. {_cost_of(group)}", flush=True)
            raise

    def _remove(self, group: Group, progress: Progress) -> None:
        while (now := self._find(group.name)) and now.is_ours and _made(now) == _made(group):
            is_going = now.state == "deleting" or self._api.delete(now)
            progress(f"Deleting {now.name}" if is_going else f"Google cannot delete {now.name} while it is {now.state}")
            self._sleep()

    def _find(self, name: str) -> Group | None:
        return next((group for group in self._api.groups() if group.name == name), None)

    def _delete_command(self, group: Group) -> str:
        return tpu_vms.delete_command(self._api.project, self._api.zone, group.name)

    def _sleep(self) -> None:
        self._pause = min(2 * self._pause, LONGEST_PAUSE)
        time.sleep(self._pause)


def _cost_of(group: Group) -> str:
    end = "it deletes itself" if group.deletes_itself else "it is removed"
    return (
        f"While up, it is billed until {end}. provision goes on with it. "
        f"To remove it: cluster.slice({group.arguments}).deprovision()"
    )


def _dead(groups: list[Group]) -> list[Group]:
    return [group for group in groups if group.is_ours and group.is_dead]


def _usable(groups: list[Group], request: PoolRequest) -> Group | None:
    suitable = [it for it in groups if it.suits(request.shape, request.num_slices, request.capacity)]
    return next((it for it in suitable if it.state == "ready"), next((it for it in suitable if it.is_coming), None))


def _made(group: Group) -> object:
    return (group.queued or group.template).get("createTime")
