"""A server that runs on a slice, and outlives the notebook."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tpu_nb._api.options import check_timeout
from tpu_nb._backends.base import Backend, serving
from tpu_nb._model.records import LogLine
from tpu_nb._model.services import ServiceInfo
from tpu_nb._monitor import startup
from tpu_nb._monitor.services import snapshot, stage_of
from tpu_nb._monitor.usage import price_of
from tpu_nb._monitor.watch import Source
from tpu_nb._session.call import Call
from tpu_nb._transport.balancer import Balancer
from tpu_nb._transport.stream import Stream, Unreachable
from tpu_nb._views.service import Lines, paused_words, services_table
from tpu_nb._views.table import Shown, Table
from tpu_nb.errors import TpuError

MOST_REPLICAS = 256
_MOST_LINES = 10_000
_LONGEST_PAUSE = 3.0
_balancers: dict[object, Balancer] = {}  # so that a service has one address in a kernel


class Service:
    """A model or another server, with its replicas. `tpu.serve` makes one, and `cluster.service` finds one.

    Displayed, it shows its replicas, their load and their cost, with a box to try a prompt in.

    Example:
        >>> service = tpu.serve("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> service.wait()
        >>> client = openai.OpenAI(base_url=f"{service.url}/v1", api_key="none")
    """

    def __init__(self, backend: Backend, info: ServiceInfo, key: str | None = None) -> None:
        self._backend, self._services, self._info, self._key = backend, serving(backend), info, key

    @property
    def name(self) -> str:
        """For `cluster.service(name)`."""
        return self._info.record.name

    @property
    def status(self) -> str:
        """`"starting"`, `"ready"`, `"paused"`, `"failed"` or `"deleted"`."""
        return info.status if (info := self._find()) else "deleted"

    @property
    def url(self) -> str:
        """An address on this machine, with no path, that leads to a ready replica for as long as this kernel lasts."""
        if not (balancer := _balancers.get(self._identity)):
            balancer = _balancers.setdefault(self._identity, Balancer(self._ways, self._why_not_ready))
        balancer.ways, balancer.why_none = self._ways, self._why_not_ready  # whose credentials may be fresher
        return balancer.url

    def wait(self, timeout: float | None = None) -> None:
        """Wait until it takes requests, and say how far it has got. Interrupting the wait leaves it running.

        Raises:
            TpuError: The server could not start, or the service is paused or deleted. The message has the cure.
            WaitTimeout: `timeout` seconds have passed.
        """
        pause = 0.1
        with Call(check_timeout(timeout)) as call:
            while True:
                try:
                    if (info := self._now()).status == "ready":
                        return self._drop_spares()
                    if info.status != "starting":
                        raise TpuError(_not_ready(info))
                    self._services.tend(info)
                    stage = stage_of(self._services, info)
                except Unreachable as error:
                    stage = str(error).splitlines()[0]
                call.waiting(f"Service {self.name!r}: {stage}", then="It goes on starting.")
                time.sleep(max(0, min(pause := min(1.3 * pause, _LONGEST_PAUSE), call.remaining)))

    def logs(self) -> list[LogLine]:
        """The last 10,000 lines of each of its hosts, as `job.logs` gives them. The hosts are numbered through."""
        return Lines(self._services.lines(self._now(), _MOST_LINES))

    def scale(self, n: int) -> None:
        """Set the number of replicas. 0 pauses the service and frees its chips, and any more starts it again."""
        record = (info := self._now()).record
        least, most = (record.least, record.most) if record.most > record.least else (1, MOST_REPLICAS)
        if isinstance(n, bool) or not isinstance(n, int) or not (n == 0 or least <= n <= most):
            raise TpuError(f"Service {self.name!r} can have 0 replicas, or {least} to {most}, not {n!r}.")
        with Call() as call:
            self._services.scale(info, n, call.waiting)
        self._drop_spares()

    def delete(self) -> None:
        """End it, and remove all its objects. What is in `storage` stays."""
        if info := self._find():
            with Call() as call:
                self._services.delete(info, call.waiting)
        self._drop_spares()

    def __repr__(self) -> str:
        record = self._info.record
        return f"<Service {record.name!r}: {record.what[:80]!r} on {record.shape}, {self._info.status}>"

    def _repr_mimebundle_(self, **options: object) -> Any:
        from tpu_nb._views.live.service_view import ServiceView

        source = Source(functools.partial(snapshot, self._backend, self.name), lambda: None)
        return ServiceView(source, self._ask if self._info.record.kind == "model" else None)._repr_mimebundle_()

    @property
    def _identity(self) -> object:
        return self._backend.target, getattr(self._backend, "log_scope", None), self.name.casefold()

    def _find(self) -> ServiceInfo | None:
        found = self._services.find(self.name)
        self._info = found or self._info
        return found

    def _now(self) -> ServiceInfo:
        if not (info := self._find()):
            raise TpuError(f"Service {self.name!r} has been deleted. tpu.serve makes it again.")
        return info

    def _ways(self) -> dict[str, Callable[[], Stream]]:
        ready = self._services.ready(self._info.record) or self._services.ready(self._now().record)
        return {it.name: functools.partial(self._services.dial, self._info.record, it) for it in ready}

    def _why_not_ready(self) -> str:
        return _not_ready(self._now())

    def _drop_spares(self) -> None:
        """One may lead to a replica that is on its way out."""
        if balancer := _balancers.get(self._identity):
            balancer.drop_spares()

    def _ask(self, prompt: str) -> Iterator[str]:
        from tpu_nb._transport.chat import ask

        return ask(self.url, self._now().record.what, prompt, self._key)


class Services(Shown, list[Service]):
    """What `cluster.services` returns: a list that displays as a table."""

    def __init__(self, backend: Backend, infos: Iterable[ServiceInfo]) -> None:
        super().__init__(Service(backend, info) for info in infos)
        self._backend = backend

    def _table(self) -> Table:
        infos = [service._info for service in self]
        prices = [price_of(self._backend, it.as_job()) for it in infos]
        hourly = [price and price.dollars * it.record.shape.chips for it, price in zip(infos, prices, strict=True)]
        return services_table(self._backend.target, infos, hourly)


def _not_ready(info: ServiceInfo) -> str:
    name = info.record.name
    if info.failure and info.status == "failed":
        holds = "\nIt keeps trying, and holds its chips. Serve it again once mended, or call delete()." * bool(
            info.wanted
        )
        return f"Service {name!r} has failed. {startup.cause(info.record, info.failure)}{holds}"
    if info.status == "paused":
        return f"Service {name!r} is paused. {paused_words(info)}"
    return f"Service {name!r} has no replica that answers yet. service.wait() says why, and waits."
