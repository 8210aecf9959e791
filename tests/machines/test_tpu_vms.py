"""`tpu://`, against the stand-in for Google. Its VMs are real sshd servers."""

import contextlib
import json
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest

import tpu_nb
from tests.places import CPU, eventually, read_until, ssh_place
from tests.stand_ins.google_cloud import GoogleCloud
from tests.stand_ins.google_cloud.project import PROJECT, TPU_ZONE
from tests.stand_ins.google_cloud.tpus import VM_ACCOUNT
from tpu_nb._backends.tpu_vms.provisioning import Provisioner
from tpu_nb.errors import HostLost, SliceBusy, SliceUnavailable, TpuError

TARGET = f"tpu://{PROJECT}/{TPU_ZONE}"
LIGHT = {"init_jax": False, "workdir": None}
BY_HAND = {
    "acceleratorType": "v4-8",
    "networkConfig": {"enableExternalIps": True},
    "metadata": {"ssh-keys": "me:theirs"},
}


@pytest.fixture
def google(tmp_path, monkeypatch):
    """With no VMs behind it."""
    monkeypatch.setenv("TPU_NB_HOME", str(tmp_path / "a home, 100% odd"))
    monkeypatch.setattr("tpu_nb._backends.tpu_vms.provisioning.LONGEST_PAUSE", 0.1)
    monkeypatch.setattr("tpu_nb._backends.tpu_vms.access._FRESH", 0)
    with GoogleCloud(tmp_path / "google") as google:
        google.policy.bindings.append({"role": "roles/editor", "members": [f"serviceAccount:{VM_ACCOUNT}"]})
        for name, value in google.variables.items():
            monkeypatch.setenv(name, value)
        yield google


@pytest.fixture
def no_login(monkeypatch):
    monkeypatch.setattr(Provisioner, "_reach", lambda *_: None)
    monkeypatch.setattr("tpu_nb._backends.tpu_vms.permissions.warning", lambda *_: "")
    monkeypatch.setattr("tpu_nb._backends.machines.ssh.Ssh", lambda *_: pytest.fail("there is no VM to reach"))


@pytest.fixture
def vms(yard, google):
    with ssh_place(yard):
        google.use_machines(yard)
        yield google.tpus
        with google.lock:
            google.tpus.close()


def on_another_computer(monkeypatch, tmp_path):
    monkeypatch.setenv("TPU_NB_HOME", str(tmp_path / "other"))
    return tpu_nb.connect(TARGET)


@pytest.mark.parametrize(
    ("shape", "count", "capacity", "version", "fields"),
    [
        ("v4-16", 2, None, "v2", set()),
        ("v5e-8", 1, "spot", "v2", {"spot"}),
        ("v5p-16", 1, "reservation:mine", "v2", {"reservationName", "guaranteed"}),
        ("v6e-16", 2, "flex-start", "v2alpha1", {"provisioningModel", "runDuration"}),
    ],
)
def test_each_generation_and_capacity(google, no_login, capsys, shape, count, capacity, version, fields):
    cluster = tpu_nb.connect(f"TPU://{PROJECT}/{TPU_ZONE}/ ")
    plan = cluster.plan(shape, count, capacity=capacity)
    assert "queued-resources create" in plan.gcloud and not google.tpus.requests
    cluster.provision(shape, count, capacity=capacity)
    said = capsys.readouterr().out
    assert ("an hour" in said) == (capacity != "spot") and "After 30 minutes" in said and "disks go too" in said
    [(asked_in, body)] = google.tpus.asked
    assert (asked_in, body.keys() - {"tpu", "queueingPolicy"}) == (version, fields) and len(google.tpus.nodes) == count
    cluster.provision(shape, count, capacity=capacity, scale_to_zero=False)
    assert len(google.tpus.asked) == 1 and cluster.plan(shape, count).gcloud == ""
    assert not any("tpu-nb-idle" in node["metadata"] for node in google.tpus.nodes.values())
    assert {(str(it.shape), it.capacity) for it in cluster.slices()} == {(shape, capacity or "on-demand")}


def test_what_cannot_be_had_is_refused_before_anything_is_made(google, no_login):
    cluster = tpu_nb.connect(TARGET)
    with pytest.raises(SliceUnavailable, match=r"has no tpu7x.*gke://.*ssh://"):
        cluster.provision("tpu7x-8")
    with pytest.raises(TpuError, match=f"connect to .tpu://{PROJECT}/us-east5-a"):
        cluster.provision("v5e-16", zone="us-east5-a")
    with pytest.raises(SliceUnavailable, match=r'has no v5e-16 that is ready.*provision\("v5e-16"\)'):
        cluster.slice("v5e-16", **LIGHT).run("pass")
    google.out_of_quota.add("spot")
    with pytest.raises(SliceUnavailable, match=r"(?s)Quota limit.*more quota"):
        cluster.provision("v5e-16", capacity="spot")
    google.policy.bindings.pop()
    with pytest.raises(
        TpuError, match=rf"(?s)could not delete itself.*{VM_ACCOUNT} --role=roles/tpu.admin.*scale_to_zero"
    ):
        cluster.provision("v5e-16")
    google.denied.add("tpu.nodes.create")
    with pytest.raises(TpuError, match=r"lacks tpu\.nodes\.create"):
        cluster.provision("v5e-16", scale_to_zero=False)
    assert [check.needed_for for check in cluster.check() if not check.ok] == ["provision", "scale_to_zero"]
    assert not google.tpus.requests


def test_a_request_that_expires_is_removed_and_the_next_capacity_tried(google, no_login):
    google.out_of_stock.add("spot")
    google.tpus.expire_at_once = True
    with pytest.raises(SliceUnavailable, match="expired before there was capacity"):
        tpu_nb.connect(TARGET).provision("v5e-16", capacity="spot")
    assert not google.tpus.requests
    tpu_nb.connect(TARGET).provision("v5e-16", capacity=["spot", "on-demand"])
    assert list(google.tpus.requests) == ["tpu-nb-v5e-16-on-demand"]
    assert [body["queueingPolicy"]["validUntilDuration"] for _, body in google.tpus.asked] == [
        "86400s",
        "600s",
        "86400s",
    ]


@pytest.mark.parametrize(
    ("state", "words"), [("WAITING_FOR_RESOURCES", "Withdrew"), ("PROVISIONING", "until it deletes itself")]
)
def test_an_interrupted_request_is_withdrawn_or_said_to_stay(google, no_login, monkeypatch, capsys, state, words):
    def interrupt(self):
        if google.tpus.requests["tpu-nb-v5e-16-on-demand"]["state"]["state"] == state:
            raise KeyboardInterrupt
        time.sleep(0.05)

    google.tpus.held_at = state
    monkeypatch.setattr(Provisioner, "_sleep", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tpu_nb.connect(TARGET).provision("v5e-16")
    assert words in capsys.readouterr().out
    eventually(lambda: bool(google.tpus.requests) == (state == "PROVISIONING"))


@pytest.mark.core_on_machines
def test_a_preempted_slice_is_replaced_and_the_job_resumes(vms, yard, monkeypatch, tmp_path):
    code = """
        import time
        from tpu_nb import host
        steps = len(list(host.storage.glob(f"{host.index}-*"))) + 1
        (host.storage / f"{host.index}-{steps}").touch()
        print("saved"); time.sleep(600 * (steps == 1))
    """
    cluster = tpu_nb.connect(TARGET)

    def submit():
        tpu = cluster.provision("v4-16", capacity="spot", storage=yard.folder_for_all("runs"), **LIGHT)
        return tpu, tpu.submit(code, name="train", outputs="steps")

    _, job = submit()
    eventually(lambda: len(list(job.logs())) == 2)
    vms.preempt("tpu-nb-v4-16-spot")
    with pytest.raises(HostLost, match=r"tpu-nb-v4-16-spot was preempted. provision replaces it"):
        job.wait(timeout=60)
    eventually(lambda: not vms.requests)
    assert job.status == "failed"
    tpu, job = submit()
    assert job.result() == {"steps": 2}
    assert on_another_computer(monkeypatch, tmp_path).job("train").result() == {"steps": 2}
    tpu.deprovision()
    assert not vms.requests and not vms.nodes
    with pytest.raises(TpuError, match="went with the disks"):
        job.result()


def test_multislice_runs_jax_and_a_live_job_hears_of_its_preemption(vms, capsys):
    cluster = tpu_nb.connect(TARGET)
    tpu = cluster.provision("v4-16", 2, capacity="spot", env=CPU, workdir=None)
    assert tpu.run("import jax; print(jax.device_count(), jax.process_count())").stdout == ["16 4\n"] * 4
    assert [(it.name, it.job) for it in cluster.slices()] == [(f"tpu-nb-v4-16-spot-x2-{n}", tpu.job.name) for n in "01"]
    with pytest.raises(SliceBusy, match="Nothing was removed"):
        cluster.slice().deprovision()
    vms.preempt("tpu-nb-v4-16-spot-x2")
    with pytest.raises(HostLost, match=r"(?s)was preempted.*variables are gone"):
        tpu.run("pass", timeout=60)
    assert "preempted" in str(cluster)
    cluster.provision("v4-16", 2, capacity="spot", env=CPU, workdir=None)
    assert "Removed tpu-nb-v4-16-spot-x2, which was preempted. Created" in capsys.readouterr().out
    assert tpu.run("print(1)").stdout == ["1\n"] * 4


def test_each_message_says_what_is_still_billed(vms, monkeypatch, capsys):
    cluster = tpu_nb.connect(TARGET)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Provisioner, "_reach", lambda *_: signal.raise_signal(signal.SIGINT))
        cluster.provision("v5e-4", capacity="spot", scale_to_zero=False)
    assert 'To remove it: cluster.slice("v5e-4", capacity="spot").deprovision()' in capsys.readouterr().out
    cluster.slice("v5e-4", capacity="spot", name="a", **LIGHT).run("pass")
    assert "tpu-nb-v5e-4-spot is billed until tpu.deprovision()." in capsys.readouterr().err
    cluster.provision("v5e-4", capacity="on-demand", name="a", **LIGHT).run("pass")
    assert "stays on the spot capacity" in capsys.readouterr().err
    cluster.slice("v5e-4", **LIGHT).deprovision()
    assert "on-demand, with its disks. Still up, and billed: tpu-nb-v5e-4-spot" in capsys.readouterr().out
    assert [it.job for it in cluster.slices()] == ["a"]


def test_a_slice_deletes_itself_only_when_nothing_uses_it(vms, yard):
    def lasts():
        time.sleep(9)
        return bool(vms.requests) and "DELETING" not in str(vms.requests)

    cluster = tpu_nb.connect(TARGET)
    tpu = cluster.provision("v4-16", scale_to_zero=False, **LIGHT)
    job = tpu.submit("import time; time.sleep(600)")
    cluster.provision("v4-16", idle_timeout=4, **LIGHT)
    time.sleep(30)  # which the VMs may take to notice that
    assert lasts()
    login = yard.machines[1].login(
        "echo in; read; setsid sleep 14 < /dev/vfio/0 >&- 2>&- &", stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    read_until(login, "in")
    job.cancel()
    assert lasts()
    login.communicate("\n")
    assert lasts()
    eventually(lambda: cluster.jobs() is None or not vms.requests)  # looking keeps nothing up
    assert not vms.nodes


def test_a_vm_that_may_not_delete_itself_says_so(vms, capsys):
    vms.vm_denied.add("tpu.nodes.delete")
    tpu_nb.connect(TARGET).provision("v5e-4")
    assert "may not delete itself, so it is billed until deprovision(). To allow it: gcloud" in capsys.readouterr().out


def test_a_vm_made_by_hand_is_used_and_never_deleted(vms, google, capsys):
    with google.lock:
        vms.add_node("mine", BY_HAND)
    cluster = tpu_nb.connect(TARGET)
    assert "never used by tpu_nb" in str(cluster) and cluster.jobs() == [] and all(it.ok for it in cluster.check())
    assert {method for method, path in google.requests if "/tpu/" in path} == {"GET"}
    tpu = cluster.provision("v4-8", **LIGHT)
    assert tpu.run("import getpass; print(getpass.getuser())").stdout == ["tpu-nb\n"]
    tpu.deprovision()
    assert "Left alone, since tpu_nb did not make them: mine" in capsys.readouterr().out
    assert vms.nodes["mine"]["metadata"]["ssh-keys"].startswith("me:theirs\ntpu-nb:ssh-ed25519 ") and not vms.asked


def test_os_login(vms):
    vms.project_metadata["enable-oslogin"] = "TRUE"
    with tpu_nb.connect(TARGET).provision("v6e-1", **LIGHT) as tpu:
        assert tpu.run("import getpass; print(getpass.getuser())").stdout == ["sa_1234\n"]
    assert "ssh-keys" not in vms.nodes["tpu-nb-v6e-1-on-demand"]["metadata"]


def test_host_keys_are_pinned(vms, google, yard):
    with google.lock:
        vms.add_node("mine", BY_HAND)
    another_key = mock.patch.object(yard.machines[0], "host_key", yard.machines[1].host_key)
    with another_key, pytest.raises(TpuError, match=r"(?s)worker 0 of mine: Host key verification failed"):
        tpu_nb.connect(TARGET).slice(**LIGHT).run("pass")
    vms.hides_guest_attributes = True
    with pytest.raises(TpuError, match="will not give the host keys of mine"):
        tpu_nb.connect(TARGET).slice(**LIGHT).run("pass")


@contextlib.contextmanager
def no_route(yard, *addresses):
    yard.office.ip(*(f"route add unreachable {it}" for it in addresses))
    try:
        yield
    finally:
        yard.office.ip(*(f"route delete unreachable {it}" for it in addresses))


def test_addresses_are_looked_up_again_and_each_route_is_tried(vms, google, yard):
    with google.lock:
        vms.add_node("mine", BY_HAND)
    machine, tpu = yard.machines[0], tpu_nb.connect(TARGET).slice(**LIGHT)
    with no_route(yard, machine.address, machine.external):
        with pytest.raises(
            TpuError, match=r"(?s)198.51.100.10.*10.210.0.10.*no active account.*firewall.*same VPC.*IAP"
        ):
            tpu.run("pass")
        machine.network.ip("address add 198.51.100.99/24 dev eth0")
        relay = "import os, socket, sys, threading; s = socket.create_connection(('198.51.100.99', 22))\n"
        relay += "up = lambda: [s.sendall(it) for it in iter(lambda: os.read(0, 65536), b'')]\n"
        relay += "threading.Thread(target=up, daemon=True).start()\n"
        relay += "for it in iter(lambda: s.recv(65536), b''): sys.stdout.buffer.write(it); sys.stdout.flush()"
        expected = (
            f"compute start-iap-tunnel vm0 22 --listen-on-stdin --project={PROJECT} --zone={TPU_ZONE} --verbosity=error"
        )
        (gcloud := yard.ssh.with_name("gcloud")).write_text(
            f"#!{sys.executable}\nimport sys\nassert ' '.join(sys.argv[1:]) == {json.dumps(expected)}\n{relay}"
        )
        tpu.run("a = 1")
        gcloud.write_text("#!/bin/sh\nexit 1")
        vms.nodes["mine"]["networkEndpoints"][0]["accessConfig"]["externalIp"] = "198.51.100.99"  # as after maintenance
        machine.cut_ssh()
        assert tpu.pull("a") == 1
        tpu.stop()
    machine.network.ip("address delete 198.51.100.99/24 dev eth0")
