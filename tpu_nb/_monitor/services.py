"""Reads a service without changing it."""

from __future__ import annotations

import contextlib
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from tpu_nb._backends.base import Backend, Services, serving
from tpu_nb._model.services import Load, Replica, ServiceInfo, ServiceSnapshot
from tpu_nb._monitor import startup
from tpu_nb._monitor.usage import price_of
from tpu_nb._protocol import services
from tpu_nb.errors import TpuError

_LINES_READ = 2000
_LARGEST_ANSWER = 8 << 20


def stage_of(backend: Services, info: ServiceInfo) -> str:
    """What a service that is starting waits for. It raises if that can never come."""
    if reason := backend.why_waiting(info):
        return reason
    lines = backend.lines(info, _LINES_READ)
    newest = max((line.host for line in lines), default=0) if info.record.shape.hosts == 1 else 0
    return startup.stage(info.record, [line.text for line in lines if line.host == newest and line.text.strip()])


def snapshot(backend: Backend, name: str, with_loads: bool = True) -> ServiceSnapshot:
    source, now = serving(backend), datetime.now(UTC)
    if not (info := source.find(name)):
        return ServiceSnapshot(None, name, {}, "", None, "", backend.simulated, now)
    stage = startup.cause(info.record, info.failure) if info.failure and info.status == "failed" else ""
    try:
        stage = stage_of(source, info) if info.status == "starting" else stage
    except TpuError as error:
        stage = str(error)
    ready = [it for it in info.replicas if it.is_ready and with_loads]
    with ThreadPoolExecutor(8) as pool:
        loads = zip(ready, pool.map(lambda it: _load(source, info, it), ready), strict=True)
    known = {replica.name: load for replica, load in loads if load}
    price = price_of(backend, info.as_job())
    hourly = price and price.dollars * info.record.shape.chips
    return ServiceSnapshot(info, name, known, stage, hourly, price.source if price else "", backend.simulated, now)


def _load(backend: Services, info: ServiceInfo, replica: Replica) -> Load | None:
    is_vllm = info.record.kind == "model" and bool(info.address)
    answer, buffer = bytearray(), memoryview(bytearray(1 << 16))
    with contextlib.suppress(OSError, TpuError), contextlib.closing(backend.dial(info.record, replica)) as stream:
        stream.settimeout(5)
        stream.sendall(f"GET {'/metrics' if is_vllm else services.METRICS_PATH} HTTP/1.0\r\n\r\n".encode())
        while len(answer) < _LARGEST_ANSWER and (count := stream.recv_into(buffer)):
            answer += buffer[:count]
    found = services.sums(answer.decode(errors="replace"))
    waiting, latency = (
        (services.VLLM_WAITING, services.VLLM_LATENCY) if is_vllm else (services.FRONT_WAITING, services.FRONT_LATENCY)
    )
    if waiting not in found:
        return None
    return Load(found[waiting], found.get(f"{latency}_count", 0), found.get(f"{latency}_sum", 0))
