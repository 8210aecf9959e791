"""The pods of a large job, as tables and watches give them. The oracle is a plain list."""

import dataclasses
from datetime import UTC, datetime

import pytest

import tpu_nb
from tests.places import eventually
from tpu_nb._backends.kubernetes.api import Api
from tpu_nb._backends.kubernetes.crowds import Crowds
from tpu_nb._backends.kubernetes.hosts import host_states
from tpu_nb._hardware import Shape
from tpu_nb._manifests import keys, rights
from tpu_nb._model.records import JobInfo, JobStatus
from tpu_nb._protocol import workloads

HOSTS = 128
JOB = JobInfo("big", "1", workloads.LIVE, Shape.parse("v5p-8x8x8"), 1, None, "me", datetime.now(UTC), JobStatus.RUNNING)


def conditions(**states):
    return [{"type": name, "status": str(state)} for name, state in states.items()]


def worker(**state):
    return [
        {"name": "worker", "state": state, "ready": "running" in state, "restartCount": 0, "image": "", "imageID": ""}
    ]


@pytest.mark.parametrize("rules", [rights.roles()[0]["rules"], [{**rights.IN_NAMESPACE[1], "verbs": ["list"]}]])
def test_each_host_is_as_a_plain_list_has_it(kube, monkeypatch, rules):
    admin, path = kube.testbed.admin, f"/api/v1/namespaces/{kube.namespace}/pods"

    def set_status(host, writer="kubelet", **status):
        admin.call("PATCH", f"{path}/big-{host}/status?fieldManager={writer}", {"status": status})

    def states(pods):
        return sorted(map(dataclasses.astuple, host_states(JOB, pods, [])))

    def listed():
        return crowds.pods(path, HOSTS)

    def counting(self, method, path, body, query, timeout):
        requests.append(query)
        return send(self, method, path, body, query, timeout)

    api = tpu_nb.connect("kube://", kubeconfig=kube.testbed.user_kubeconfig(kube.namespace, rules))._backend._api
    crowds, requests, send = Crowds(api), [], Api._send
    with kube.testbed.frozen("controller-manager"):  # which would remove pods whose nodes do not exist
        try:
            for host in range(HOSTS + 1):
                labels = {keys.JOBSET_NAME: "big" if host < HOSTS else "small", keys.HOST_INDEX: str(host)}
                spec = {"nodeName": f"none-{host}", "containers": [{"name": "worker", "image": "none"}]}
                admin.call("POST", path, {"metadata": {"name": f"big-{host}", "labels": labels}, "spec": spec})
                up = conditions(Ready=True, ContainersReady=True)
                set_status(host, phase="Running", conditions=up, containerStatuses=worker(running={}))
            monkeypatch.setattr(Api, "_send", counting)
            assert len(listed()) == HOSTS + 1 and sum("metadata.name" in it["fieldSelector"] for it in requests) == 9

            set_status(40, "kube-controller-manager", conditions=conditions(Ready=False, ContainersReady=True))
            set_status(50, containerStatuses=worker(terminated={"exitCode": 137, "reason": "OOMKilled"}))
            set_status(60, containerStatuses=worker(terminated={"exitCode": 70, "reason": "Error"}))
            for host in range(61, 100):  # which only follow it
                set_status(host, containerStatuses=worker(terminated={"exitCode": 75, "reason": "Error"}))
            for host in range(20):
                set_status(host, message="a later change")
            right = states(api.items(path))
            eventually(lambda: states(listed()) == right)
            assert [host for host, state, *_ in right if state == "lost"] == [40, 50, 60]

            eventually(
                lambda: all(it.get("status", {}).get("message") for it in listed() if "-19" in it["metadata"]["name"])
            )
            requests.clear()
            assert states(listed()) == right
            assert any("includeObject" in it and "watch" not in it for it in requests) == (len(rules) == 1)
        finally:
            admin.call("DELETE", f"{path}?gracePeriodSeconds=0")
