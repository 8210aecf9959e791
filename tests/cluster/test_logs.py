"""Pods' logs through what really happens to them."""

import copy
import itertools
import threading

import pytest

from tests.places import HOST, eventually, in_background
from tpu_nb._backends.base import LogsGone
from tpu_nb._backends.kubernetes import logs, pod_log
from tpu_nb._backends.kubernetes.api import Api
from tpu_nb._manifests import keys

# Longer than what the container runtime writes at once, and cut by it in the middle of a character.
LINES = ["first", "", "", "é€😀" * 3_000, "same", "same", " \t", '{"tpu_nb": 1}']
PRINT_LINES = f"""
for line in {LINES!r}: print(line)
os.write(1, b'\\xe2\\x82'); time.sleep(0.05); written = os.write(1, b'\\xac\\n')
"""
POD_GONE = "[Lines may be missing from here on: the pod is gone]"


@pytest.fixture
def tpu(kube, monkeypatch):
    monkeypatch.setattr(logs, "_POLL", 0.25)
    kube.testbed.regroup({"pool": "2x4"})
    tpu = kube.slice("v5e-8", init_jax=False)
    tpu.run(HOST, setup="basics")
    return tpu


class Follower:
    """Keeps each host's lines so far."""

    def __init__(self, job):
        self.seen = {0: [], 1: []}
        self.end = in_background(lambda: [self.seen[line.host].append(line.text) for line in job.logs(follow=True)])

    def has(self, word):
        assert not self.end.done(), self.end.result()
        return all(word in lines for lines in self.seen.values())


def no_hub():
    raise ConnectionRefusedError


def say(tpu, word, *followers):
    tpu.run(f"print({word!r})")
    eventually(lambda: all(follower.has(word) for follower in followers))


@pytest.mark.parametrize("has_hub", [True, False])
def test_following_through_cuts_and_a_restart(kube, tpu, monkeypatch, has_hub):
    job = tpu.job
    if not has_hub:
        monkeypatch.setattr(logs, "HubFeed", lambda connect, hosts, feed=logs.HubFeed: feed(no_hub, hosts))
    streamed = Follower(job)
    say(tpu, "start", streamed)
    with monkeypatch.context() as patch:
        patch.setattr(logs, "MOST_STREAMS", 1)
        many = Follower(job)
        eventually(lambda: many.has("start"))
    for turn in "ab":
        tpu.run(PRINT_LINES)
        say(tpu, turn, streamed, many)
        kube.testbed.cut_connections()
    say(tpu, "c", streamed, many)
    kube.testbed.evict(kube.namespace, kube.pod(job, 1)["metadata"]["name"])
    eventually(lambda: (now := job._refresh()).restarts == 1 and now.status == "running")
    tpu.restart()
    say(tpu, "after", streamed, many)
    late = [line.text for line in job.logs(host=0)]
    tpu.stop()

    before = ["start", *LINES, "€", "a", *LINES, "€", "b", "c"]
    for follower in (streamed, many):
        follower.end.result()
        for lines in follower.seen.values():
            assert lines[: len(before)] == before
            # Either pod can go before its log has been read to the end.
            marks = ([], [POD_GONE])
            rest = [line for line in lines[len(before) :] if not line.startswith("Host 1 was lost")]
            assert rest in [[*evicted, "after", *stopped] for evicted in marks for stopped in marks]
    assert late == ["[Lines from before a restart are missing: their pod is gone]", "after"]


def test_many_hosts_are_followed_through_the_hub_and_a_flood_is_read_from_its_pod(tpu, monkeypatch):
    reads, request = [], pod_log.PodLog._request
    monkeypatch.setattr(pod_log.PodLog, "_request", lambda log, follow: reads.append(log.host) or request(log, follow))
    monkeypatch.setattr(logs, "MOST_STREAMS", 1)
    say(tpu, "start", follower := Follower(tpu.job))
    reads.clear()
    for word in "abc":
        say(tpu, word, follower)
    assert reads == []
    tpu.run("for n in range(20_000 * host): print(n)")
    say(tpu, "d", follower)
    assert set(reads) == {1} and follower.seen[1] == ["start", *"abc", *map(str, range(20_000)), "d"]
    tpu.stop()
    follower.end.result()


def test_rotation_loses_nothing_for_a_follower_and_is_marked_for_a_latecomer(kube, tpu):
    follower = Follower(tpu.job)
    say(tpu, "before", follower)
    # The kubelet looks every 10 s for files over 10 MiB, which only the last of these lines make it.
    tpu.run("for n in range(350 * host): print(n, 'x' * 30_000)")
    uid = kube.pod(tpu.job, 1)["metadata"]["uid"]
    eventually(lambda: len(list(kube.testbed.folder.glob(f"*/var/log/pods/*_{uid}/worker/0.log*"))) > 1)
    # The runtime writes to the old file until it has opened the new one.
    eventually(lambda: list(kube.testbed.folder.glob(f"*/var/log/pods/*_{uid}/worker/0.log")))
    say(tpu, "after", follower)
    seen = follower.seen[1]
    assert [line.split()[0] for line in seen] == ["before", *map(str, range(350)), "after"]

    mark, *rest = (line.text for line in tpu.job.logs(host=1))
    assert mark == f"[{352 - len(rest)} lines are missing: the node rotated its log]" and rest == seen[-len(rest) :]
    tpu.stop()
    follower.end.result()


def test_hundreds_of_pods_a_read_that_is_cut_and_pods_that_vanish(kube, tpu, monkeypatch):
    tpu.run("for n in range(1 if host else 300): print(n, 'x' * 1000)")
    job, backend, request, send = tpu.job, tpu.job._backend, pod_log.PodLog._request, Api._send
    eventually(lambda: len(list(job.logs())) == 301)
    running, pods = job._refresh(), backend._store.pods(job._info)

    # Host 1's pod, listed as the pod of 200 hosts.
    crowd = [copy.deepcopy(pod) for pod in [kube.pod(job, 1)] * 200]
    for host, pod in enumerate(crowd):
        pod["metadata"]["uid"] = str(host)
        pod["metadata"]["labels"] |= {keys.SLICE_INDEX: str(host // 2), keys.HOST_INDEX: str(host % 2)}
    readers, follows = set(), set()

    def noting(api, method, path, body, query, timeout):
        if path.endswith("/log"):
            readers.add(threading.current_thread())
            follows.add(query["follow"])
        return send(api, method, path, body, query, timeout)

    with monkeypatch.context() as patch:
        patch.setattr(Api, "_send", noting)
        batches = logs.JobLogs(backend._api, range(200), lambda: (running, crowd), no_hub).read(follow=True)
        lines = itertools.islice(itertools.chain.from_iterable(batches), 200)
        assert sorted(line.host for line in lines) == list(range(200))
        batches.close()
    assert follows == {"false"} and len(readers) <= logs.MOST_STREAMS

    def cut_short(log, follow):
        for batch in request(log, follow):
            yield batch
            raise logs.Unreachable("the connection failed")

    with monkeypatch.context() as patch:
        patch.setattr(pod_log.PodLog, "_request", cut_short)
        patch.setattr(pod_log, "_PATIENCE", 0.5)
        assert [int(line.text.split()[0]) for line in job.logs(host=0)] == list(range(300))

    tpu.stop()
    ended = job._refresh()
    backend.delete(ended)
    eventually(lambda: not backend._store.pods(ended))
    [[line]] = logs.JobLogs(backend._api, [0], lambda: (running, pods), no_hub).read(False)
    assert line.text == POD_GONE
    for listed in (pods, []):
        with pytest.raises(LogsGone, match="logs_url"):
            next(logs.JobLogs(backend._api, [0, 1], lambda listed=listed: (ended, listed), no_hub).read(False))
