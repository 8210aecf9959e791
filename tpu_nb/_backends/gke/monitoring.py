"""A job's metrics from Cloud Monitoring."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from tpu_nb._backends.google import Google, GoogleError, Json
from tpu_nb._manifests import keys
from tpu_nb._manifests.log_filter import host_of_pod, pod_pattern
from tpu_nb._model.records import JobInfo, LogScope, Metric
from tpu_nb._protocol.names import resource_name

MOST_POINTS = 240  # of one curve
MOST_POINTS_OF_HOSTS = 10_000  # of one metric, over all hosts
_MINUTE = 60  # how often GKE samples, and the shortest alignment
_POD = "resource.labels.pod_name"


@dataclass(frozen=True)
class _Kind:
    name: str
    type: str  # under kubernetes.io/
    unit: str
    over_time: str = "MEAN"
    over_series: str = ""  # a pod has one for each chip or message size
    by_host: bool = False


# With no host, a latency is over all transfers of the job.
_KINDS = (
    _Kind("duty_cycle", "container/accelerator/duty_cycle", "percent", "MEAN", "MEAN", by_host=True),
    _Kind("memory_used", "container/accelerator/memory_used", "bytes", "MAX", "SUM", by_host=True),
    _Kind("memory_total", "container/accelerator/memory_total", "bytes", "MAX", "SUM", by_host=True),
    _Kind("scheduling_goodput", "jobset/scheduling_goodput", "fraction"),
    _Kind("runtime_goodput", "jobset/proxy_runtime_goodput", "fraction"),
    _Kind("interruptions", "jobset/times_between_interruptions", "count", "SUM"),
    *(
        _Kind(f"{name}_latency", f"container/multislice/{part}/{name}_latencies", "microseconds", "SUM", "SUM")
        for part, name in (
            ("network", "dcn_transfer"),
            ("network", "collective_end_to_end"),
            ("accelerator", "host_to_device_transfer"),
            ("accelerator", "device_to_host_transfer"),
        )
    ),
)
_UPTIME = _Kind("uptime", "container/uptime", "seconds", "MAX", "MAX")


def read_metrics(google: Google, job: JobInfo, scope: LogScope, *, until: datetime | None = None) -> list[Metric]:
    """Oldest first. A container's series do not say which run they are of, so `until` is when a later one began."""
    end = until or datetime.now(UTC)
    if end <= job.created:
        return []
    if job.ended:  # or a short job of last week would shrink to one point
        end = min(end, (job.finished or _last_seen(google, job, scope, end)) + timedelta(seconds=_MINUTE))

    def read(kind: _Kind) -> list[Metric]:
        points = min(MOST_POINTS, MOST_POINTS_OF_HOSTS // job.hosts) if kind.by_host else MOST_POINTS
        found = _series(google, job, scope, kind, end, _period(job, end, max(points, 1)))
        return [metric for one in found for metric in _metrics(job, scope, kind, one)]

    with ThreadPoolExecutor(5, "tpu_nb metrics") as pool:
        metrics = [metric for some in pool.map(read, _KINDS) for metric in some]
    # A host's old and new pod can share a period.
    unique = {(metric.time, metric.name, metric.host or 0): metric for metric in metrics}
    return [unique[key] for key in sorted(unique)]


def percentile(distribution: Json, percent: float) -> float | None:
    """Interpolated within its bucket. The last bucket has no upper bound, and gives its lower one."""
    counts = [int(count) for count in distribution.get("bucketCounts", ())]
    bounds = _bounds(distribution.get("bucketOptions", {}))
    rank = sum(counts) * percent / 100
    for index, count in enumerate(counts if bounds else ()):
        if count and rank <= count:
            if index >= len(bounds):
                return bounds[-1]
            low = bounds[index - 1] if index else min(0, bounds[0])
            return low + (bounds[index] - low) * rank / count
        rank -= count
    return None


def _bounds(options: Json) -> list[float]:
    """The upper bound of each bucket but the last. JSON leaves out what is 0."""
    if linear := options.get("linearBuckets"):
        return [linear.get("offset", 0) + linear["width"] * i for i in range(linear["numFiniteBuckets"] + 1)]
    if growing := options.get("exponentialBuckets"):
        return [growing["scale"] * growing["growthFactor"] ** i for i in range(growing["numFiniteBuckets"] + 1)]
    return list(options.get("explicitBuckets", {}).get("bounds", ()))


def _last_seen(google: Google, job: JobInfo, scope: LogScope, end: datetime) -> datetime:
    """For a job that was deleted, and so has no record of its end."""
    series = _series(google, job, scope, _UPTIME, end, _period(job, end, 5_000))
    return max((_time(point) for one in series for point in one.get("points", ())), default=end)


def _period(job: JobInfo, end: datetime, points: int) -> int:
    return _MINUTE * max(1, math.ceil((end - job.created).total_seconds() / points / _MINUTE))


def _series(google: Google, job: JobInfo, scope: LogScope, kind: _Kind, end: datetime, period: int) -> list[Json]:
    labels = {"location": scope.location, "cluster_name": scope.cluster}
    if kind.type.startswith("jobset/"):
        terms = ['resource.type="k8s_entity"']
        labels |= {"entity_type": "jobset", "entity_name": resource_name(job.name)}
    else:
        terms = ['resource.type="k8s_container"', f'{_POD}=monitoring.regex.full_match("{pod_pattern(job)}")']
        labels |= {"namespace_name": scope.namespace, "container_name": keys.CONTAINER}
    terms += [f"resource.labels.{label}={json.dumps(value)}" for label, value in labels.items() if value]
    query = {
        "filter": " AND ".join([f'metric.type="kubernetes.io/{kind.type}"', *terms]),
        "interval.startTime": job.created.isoformat(),
        "interval.endTime": end.isoformat(),
        "aggregation.alignmentPeriod": f"{period}s",
        "aggregation.perSeriesAligner": f"ALIGN_{kind.over_time}",
    }
    if kind.over_series:
        query["aggregation.crossSeriesReducer"] = f"REDUCE_{kind.over_series}"
    if kind.by_host:
        query["aggregation.groupByFields"] = _POD
    try:
        pages = google.pages("monitoring", f"projects/{google.project}/timeSeries", **query)
        return [series for page in pages for series in page.get("timeSeries", ())]
    except GoogleError as error:
        if error.status != 404:  # the project has never had this metric
            raise
    return []


def _metrics(job: JobInfo, scope: LogScope, kind: _Kind, series: Json) -> Iterator[Metric]:
    labels = series.get("resource", {}).get("labels", {})
    host = host_of_pod(job, labels.get("pod_name", "")) if kind.by_host else None
    # Checked here, since a filter fails on a label that does not exist, and GKE may leave the UID empty.
    namespace = labels.get("entity_namespace") or labels.get("namespace") or scope.namespace
    uid = labels.get("entity_uid") or job.uid
    if (namespace, uid) != (scope.namespace, job.uid) or (kind.by_host and host is None):
        return
    for point in series.get("points", ()):
        value = point.get("value", {})
        if (spread := value.get("distributionValue")) is None:
            numbers = {kind.name: value.get("doubleValue", value.get("int64Value"))}
        elif kind.unit == "count":
            numbers = {kind.name: spread.get("count", 0)}
        else:
            numbers = {f"{kind.name}_p{percent}": percentile(spread, percent) for percent in (50, 99)}
        for name, number in numbers.items():
            if number is not None and math.isfinite(float(number)):
                yield Metric(_time(point), name, float(number), "monitoring", kind.unit, host)


def _time(point: Json) -> datetime:
    return datetime.fromisoformat(point["interval"]["endTime"])
