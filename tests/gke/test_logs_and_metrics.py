"""Cloud Logging and Cloud Monitoring: first with entries and series made here, then behind a job on real pods."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from google.cloud.logging_v2.types import LogEntry
from google.cloud.monitoring_v3 import TimeSeries

import tpu_nb
from tests.places import HOST, eventually
from tests.stand_ins.google_cloud.project import CLUSTER, PROJECT, REGION
from tpu_nb._backends.base import LogsGone
from tpu_nb._backends.gke import cloud_logging, monitoring
from tpu_nb._backends.google import Google
from tpu_nb._model.records import JobInfo, JobStatus, LogScope, Metric
from tpu_nb._protocol.logformat import encode_lines
from tpu_nb._protocol.workloads import DETACHED
from tpu_nb._transport.stream import Unreachable

START = datetime(2020, 1, 2, tzinfo=UTC)
MINUTE = timedelta(minutes=1)
SCOPE = LogScope("team", PROJECT, REGION, CLUSTER)
PLACE = {"project_id": PROJECT, "location": REGION, "cluster_name": CLUSTER}
JOB = JobInfo("sweep", "uid", DETACHED, tpu_nb.Shape.parse("v5e-64"), 2, None, "me", START, JobStatus.SUCCEEDED)
JOB = replace(JOB, finished=START + 10 * MINUTE)
LATENCIES = {
    "dcn_transfer_latency": "container/multislice/network/dcn_transfer_latencies",
    "collective_end_to_end_latency": "container/multislice/network/collective_end_to_end_latencies",
    "host_to_device_transfer_latency": "container/multislice/accelerator/host_to_device_transfer_latencies",
    "device_to_host_transfer_latency": "container/multislice/accelerator/device_to_host_transfer_latencies",
}


class Clock:
    """Stands in for the `time` module, so that a minute's wait takes none."""

    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(cloud_logging, "time", clock)
    monkeypatch.setattr("tests.stand_ins.google_cloud.logs.time", clock)
    cloud_logging._calls.clear()
    yield clock
    cloud_logging._calls.clear()


def container(host=0, suffix="abcde", job="sweep", **labels):
    pod = f"{job}-slice-{host // 16}-{host % 16}-{suffix}"
    own = {"namespace_name": "team", "pod_name": pod, "container_name": "worker"}
    return {"type": "k8s_container", "labels": PLACE | own | labels}


def jobset(**labels):
    own = {"entity_type": "jobset", "entity_name": "sweep", "entity_namespace": "team", "entity_uid": "uid"}
    return {"type": "k8s_entity", "labels": PLACE | own | labels}


def entry(n, text, *, at=None, host=0, attempt=0, uid="uid", stream="stdout", **pod):
    """The worker's line number `n`, printed `at` seconds after the job began."""
    time = START + timedelta(seconds=n if at is None else at)
    record = json.loads(encode_lines([text], n, stream=stream, host=host, attempt=attempt, time=time.timestamp()))
    labels = {"jobset-name": "sweep", "restart-attempt": str(attempt)} | ({"jobset-uid": uid} if uid else {})
    return LogEntry(
        resource=container(host, **{"suffix": f"try{attempt}"} | pod),
        labels={f"k8s-pod/jobset_sigs_k8s_io/{key}": value for key, value in labels.items()},
        timestamp=time,
        severity=record.pop("severity"),
        json_payload=record,
    )


def lines(hosts=range(32), job=JOB):
    return [line for batch in cloud_logging.read_logs(Google(PROJECT, None), job, SCOPE, hosts) for line in batch]


def texts(*arguments):
    return [line.text for line in lines(*arguments)]


def series(metric, resource, values, start=START):
    """A point a minute."""
    kinds = {int: "int64_value", float: "double_value", dict: "distribution_value"}
    points = [
        {"interval": {"end_time": start + minute * MINUTE}, "value": {kinds[type(value)]: value}}
        for minute, value in enumerate(values, 1)
    ]
    return TimeSeries(metric={"type": f"kubernetes.io/{metric}"}, resource=resource, points=points)


def spread(*counts):
    """Over the buckets below 0, 0 to 100, 100 to 200, and from 200 up."""
    options = {"linear_buckets": {"num_finite_buckets": 2, "width": 100}}
    return {"count": sum(counts), "bucket_counts": counts, "bucket_options": options}


def metrics(job=JOB, **options):
    return monitoring.read_metrics(Google(PROJECT, None), job, SCOPE, **options)


class TestCloudLogging:
    def test_each_line_once_and_in_order_with_gaps_marked(self, google, monkeypatch):
        monkeypatch.setattr(cloud_logging, "_PAGE", 1)
        google.log_entries += [
            *(entry(n, text, at=0) for n, text in [(1, ""), (0, "first"), (1, ""), (2, "")]),
            entry(5, "after a gap"),
            entry(7, "last of its pod"),
            entry(0, "restarted", at=8, attempt=1),
        ]
        assert texts() == [
            *("first", "", ""),
            *("[2 lines are missing: not in Cloud Logging]", "after a gap"),
            *("[1 line is missing: not in Cloud Logging]", "last of its pod", "restarted"),
        ]

    def test_only_the_worker_of_the_hosts_asked_for(self, google):
        google.log_entries += [entry(0, f"of {host}", host=host) for host in (1, 10, 17, 18)]
        google.log_entries.append(entry(1, "sidecar", host=1, container_name="gke-gcsfuse-sidecar"))
        assert [(line.host, line.text, line.time) for line in lines([1])] == [(1, "of 1", START)]
        assert texts(range(16, 32)) == ["of 17", "of 18"] and texts([10, 18]) == ["of 10", "of 18"]
        assert texts([2]) == []

    def test_streams_and_lines_that_are_not_the_workers(self, google):
        out, err, crash, outcome = entry(0, "out"), entry(1, "err", stream="stderr"), entry(2, ""), entry(3, "")
        crash.text_payload = "Fatal Python error\n"
        outcome.json_payload = {"tpu_nb": 1, "outcome": "AAAA"}
        google.log_entries += [out, err, crash, outcome]
        expected = [("stdout", "out"), ("stderr", "err"), ("stderr", "Fatal Python error")]
        assert [(line.stream, line.text) for line in lines()] == expected

    @pytest.mark.parametrize("uids", [("old", "uid", "new"), (None, None, None)], ids=["JobSet 0.9", "older"])
    def test_other_jobs_of_the_same_name_are_left_out(self, google, uids):
        for at, uid, name in zip((-5, 0, 5), uids, ("earlier", "ours", "later"), strict=True):
            google.log_entries += [entry(n, name, at=at + n, uid=uid, suffix=name) for n in range(2)]
        assert texts() == ["ours", "ours"]

    def test_a_long_log_stays_within_the_quota(self, google, monkeypatch, clock, capsys):
        monkeypatch.setattr(cloud_logging, "_PAGE", 1)
        google.log_entries += [entry(n, str(n)) for n in range(70)]
        assert texts() == list(map(str, range(70)))
        assert len(google.requests) == 71  # one page is empty, and no call is refused
        assert clock.now == 60 and "Waiting 60 s" in capsys.readouterr().err

    def test_a_quota_that_others_have_used_is_waited_for(self, google, monkeypatch):
        monkeypatch.setattr("tpu_nb._backends.google._RETRIES", 0)
        google.log_entries += [entry(0, "a"), entry(1, "b")]
        google.log_calls_per_minute = 2
        assert texts() == ["a", "b"]
        google.log_calls_per_minute = 0
        with pytest.raises(Unreachable, match="Quota exceeded"):
            lines()

    def test_no_logs_and_no_right_each_name_the_cure(self, google):
        with pytest.raises(LogsGone, match="--logging=SYSTEM,WORKLOAD"):
            lines()
        google.denied.add("logging.logEntries.list")
        with pytest.raises(LogsGone, match=r"roles/logging\.viewer"):
            lines()


class TestCloudMonitoring:
    def test_a_hosts_chips_are_combined(self, google):
        for host, duty in [(1, 20), (1, 40), (10, 0), (17, 90)]:
            google.time_series += [
                series(f"container/accelerator/{name}", container(host), [value])
                for name, value in {"duty_cycle": duty, "memory_used": 3 << 30, "memory_total": 16 << 30}.items()
            ]
        assert metrics() == [
            Metric(START + MINUTE, name, value, "monitoring", unit, host)
            for name, unit, values in [
                ("duty_cycle", "percent", [30, 0, 90]),
                ("memory_total", "bytes", [32 << 30, 16 << 30, 16 << 30]),
                ("memory_used", "bytes", [6 << 30, 3 << 30, 3 << 30]),
            ]
            for host, value in zip((1, 10, 17), values, strict=True)
        ]

    def test_goodput_and_interruptions(self, google):
        google.time_series += [
            series("jobset/scheduling_goodput", jobset(), [0.0, 0.9]),
            series("jobset/proxy_runtime_goodput", jobset(entity_uid=""), [0.5]),
            series("jobset/times_between_interruptions", jobset(), [spread(), spread(0, 1, 1)]),
        ]
        assert [(it.time - START, it.name, it.value, it.unit, it.host) for it in metrics()] == [
            (MINUTE, "interruptions", 0, "count", None),
            (MINUTE, "runtime_goodput", 0.5, "fraction", None),
            (MINUTE, "scheduling_goodput", 0, "fraction", None),
            (2 * MINUTE, "interruptions", 2, "count", None),
            (2 * MINUTE, "scheduling_goodput", 0.9, "fraction", None),
        ]

    def test_latencies_are_percentiles_over_all_hosts(self, google):
        for metric in LATENCIES.values():
            google.time_series.append(series(metric, container(0), [spread(0, 80), spread()]))
            google.time_series.append(series(metric, container(17), [spread(0, 0, 20), spread()]))
        assert sorted((it.name, it.value, it.unit, it.host) for it in metrics()) == [
            (f"{name}_{which}", value, "microseconds", None)
            for name in sorted(LATENCIES)
            for which, value in (("p50", 62.5), ("p99", 195))
        ]

    @pytest.mark.parametrize(
        ("options", "counts", "median"),
        [
            ({"exponentialBuckets": {"numFiniteBuckets": 3, "growthFactor": 2, "scale": 10}}, ["0", "0", "4"], 30),
            ({"linearBuckets": {"numFiniteBuckets": 2, "width": 10, "offset": 5}}, ["0", "2"], 10),
            ({"explicitBuckets": {"bounds": [8, 50]}}, ["2"], 4),
            ({"explicitBuckets": {"bounds": [8, 50]}}, ["0", "0", "2"], 50),
            ({}, ["2"], None),
        ],
    )
    def test_each_kind_of_bucket(self, options, counts, median):
        assert monitoring.percentile({"bucketOptions": options, "bucketCounts": counts}, 50) == median

    def test_other_jobs_are_left_out(self, google):
        latency = LATENCIES["dcn_transfer_latency"]
        others = [container(job="sweep-slice-2"), container(namespace_name="other"), container(cluster_name="other")]
        google.time_series += [
            *(series(latency, resource, [spread(0, 1)]) for resource in others),
            *(series(latency, container(), [spread(0, 1)], START + n * MINUTE) for n in (-2, 12)),
            series("jobset/scheduling_goodput", jobset(entity_uid="other"), [1.0]),
            series("jobset/scheduling_goodput", jobset(entity_uid="", entity_namespace="other"), [1.0]),
            series("container/accelerator/duty_cycle", container(), [1, 2, 3]),
        ]
        assert [it.value for it in metrics()] == [1, 2, 3]
        assert [it.value for it in metrics(until=START + 2 * MINUTE)] == [1, 2]

    def test_a_long_job_is_thinned_and_a_deleted_one_keeps_its_detail(self, google):
        google.time_series.append(series("jobset/scheduling_goodput", jobset(), [0.5] * 600))
        google.time_series.append(series("container/uptime", container(), [1.0] * 10))
        assert [it.value for it in metrics(replace(JOB, finished=START + 599 * MINUTE))] == [0.5] * 200
        assert len(metrics(replace(JOB, finished=None), until=START + timedelta(days=3))) == 11


def test_a_job_on_pods_that_go_one_by_one(gke, monkeypatch, capsys):
    cluster = tpu_nb.connect(gke.target, namespace=gke.namespace)
    tpu = cluster.provision("v5e-8", scale_to_zero=False, workdir=None, init_jax=False)
    code = f"{HOST}import tpu_nb.host\ntpu_nb.host.report(loss=2)\nprint(word, host, '\\n\\né€😀')"

    def run(word):
        job = tpu.submit(code, name="sweep", inputs={"word": word})
        job.wait()
        gke.collect_logs()
        return job

    def read(job, **options):
        by_host = {}
        for line in job.logs(**options):
            by_host.setdefault(line.host, []).append(line.text)
        return by_host

    def remove_pod(host):
        selector = f"batch.kubernetes.io/job-completion-index={host}"
        gke.testbed.kubectl("-n", gke.namespace, "delete", "pods", "-l", selector)

    def printed(word):
        return {host: [f"{word} {host} ", "", "é€😀"] for host in (0, 1)}

    earlier, job = run("earlier"), run("later")
    eventually(lambda: not job._backend._store.pods(earlier._info))
    assert read(job) == printed("later") and not [path for _, path in gke.requests if "logging" in path]

    # Both runs have pods of this name, and only the time tells their series apart.
    duty = series("container/accelerator/duty_cycle", container(1, namespace_name=gke.namespace), [75])
    duty.points[0].interval.end_time = job._info.created + timedelta(milliseconds=1)
    gke.time_series.append(duty)
    assert {(it.source, it.name, it.value) for it in job.metrics()} == {
        ("report", "loss", 2),
        ("monitoring", "duty_cycle", 75),
    }
    assert "duty_cycle" not in [it.name for it in earlier.metrics()]
    gke.denied.add("monitoring.timeSeries.list")
    assert {it.name for it in job.metrics()} == {"loss"} and "roles/monitoring.viewer" in capsys.readouterr().err

    remove_pod(1)
    monkeypatch.setattr(cloud_logging, "_DELAY", timedelta(days=1))
    *whole, mark = read(job, host=1)[1]
    assert whole == printed("later")[1] and "up to a minute" in mark
    monkeypatch.setattr(cloud_logging, "_DELAY", timedelta(0))
    assert read(job) == printed("later")
    gke.denied.add("logging.logEntries.list")
    assert read(job) == printed("later") | {1: ["[This host's lines are missing: its pod is gone]"]}
    gke.denied.clear()

    remove_pod(0)
    assert read(job, follow=True) == printed("later") and read(earlier) == printed("earlier")
