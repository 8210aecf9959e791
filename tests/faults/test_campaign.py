"""Each kind of fault once. `--faults N --seed S` makes it a long campaign."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import threading
import time

import pytest

import tpu_nb
from tests.faults.campaign import LOST, Campaign
from tests.places import eventually, local_place, ssh_place
from tests.stand_ins.google_cloud import GoogleCloud
from tests.testbed import cgroups
from tpu_nb._worker.archive import worker_zip
from tpu_nb.errors import TpuError

pytestmark = pytest.mark.timeout(0)  # every call in a campaign has a limit of its own


def run(request, campaign, kinds):
    campaign.run(request.config.getoption("--faults") or kinds)
    print(f"\nFaults: {dict(sorted(campaign.caused.items()))}\nIn: {dict(campaign.met)}")
    print(f"Outcomes: {dict(campaign.outcomes)}")
    assert len(campaign.caused) == kinds and campaign.outcomes[LOST]


@pytest.fixture
def small_disk(tmp_path_factory, tmp_path):
    """The local cluster, with its files on a disk that can be filled."""
    with local_place(tmp_path_factory) as place:
        home = place.variables["TPU_NB_HOME"]
        if subprocess.call(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", home]):
            pytest.skip("filling a disk needs root, to mount a small one")
        try:
            yield place
        finally:
            for job in place.cluster.jobs():
                job.cancel()
            subprocess.run(["umount", "--lazy", home], check=True)


@pytest.mark.slow
def test_local_cluster(request, small_disk, tmp_path):
    def delay(campaign, host):
        os.kill(hub := campaign.pids(0)[1], signal.SIGSTOP)
        time.sleep(campaign.dice.uniform(0, 2))
        os.kill(hub, signal.SIGCONT)

    def fill_disk(campaign, host):
        ballast = os.path.join(small_disk.variables["TPU_NB_HOME"], "ballast")
        with contextlib.suppress(OSError), open(ballast, "wb") as file:
            file.write(bytes(64 << 20))
        time.sleep(1)
        os.unlink(ballast)

    faults = {
        "kill an executor": lambda campaign, host: os.kill(campaign.pids(host)[0], signal.SIGKILL),
        "kill a supervisor": lambda campaign, host: os.kill(campaign.pids(host)[1], signal.SIGKILL),
        "lose the notebook": Campaign.kill_notebook,
        "cut the tunnel": lambda campaign, host: campaign.notebook.process.send_signal(signal.SIGUSR1),
        "delay the tunnel": delay,
        "fill the disk": fill_disk,
    }
    seed = request.config.getoption("--seed")
    run(request, Campaign("local", None, str(tmp_path), tmp_path / "campaign", faults, seed, hosts=4), len(faults))
    eventually(lambda: not small_disk.leftovers())


def test_local_job_that_has_no_room_to_start_says_so(small_disk):
    home = small_disk.variables["TPU_NB_HOME"]
    with open(os.path.join(home, "ballast"), "wb") as file:
        file.write(bytes(shutil.disk_usage(home).free - len(worker_zip()) - (80 << 10)))
    with pytest.raises(TpuError, match="could not start: No space left on device"):
        small_disk.slice(init_jax=False).run("pass")


def test_ssh(request, yard):
    def kill(which):
        return lambda campaign, host: machines[host].as_root("kill", "-KILL", str(campaign.pids(host)[which]))

    def delay(campaign, host):
        machines[host].set_link("down")
        time.sleep(campaign.dice.uniform(0, 3))
        machines[host].set_link("up")

    machines, storage = yard.machines, yard.folder_for_all("runs")
    faults = {
        "kill an executor": kill(0),
        "kill a supervisor": kill(1),
        "kill a machine by a reboot": lambda campaign, host: machines[host].reboot(),
        "lose the notebook": Campaign.kill_notebook,
        "cut SSH": lambda campaign, host: machines[0].cut_ssh(),
        "delay the network": delay,
    }
    with ssh_place(yard) as place:
        seed = request.config.getoption("--seed")
        run(
            request,
            Campaign(place.target, None, str(storage), storage / "campaign", faults, seed, hosts=4),
            len(faults),
        )


def test_kubernetes(request, kube, tmp_path, monkeypatch):
    bed = kube.testbed

    def pod(host):
        return kube.pod(kube.cluster.job("campaign"), host)["metadata"]

    def kill_processes(campaign, host):
        for pid in cgroups.processes_of_pod(bed._files.read("cgroups.json")[0], pod(host)["uid"]):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def delay(campaign, host):
        with bed.silent():
            time.sleep(campaign.dice.uniform(0, 3))

    def evict_and_end_watches(campaign, host):
        """A notebook watches only while it waits for pods."""

        def cut_until_they_are_back():
            while campaign.setup_time() == before and campaign.notebook.process.returncode is None:
                bed.cut_connections()
                time.sleep(dice.uniform(0.2, 1.5))

        before, dice = campaign.setup_time(), random.Random(campaign.dice.random())
        bed.evict(kube.namespace, pod(host)["name"])
        threading.Thread(target=cut_until_they_are_back, daemon=True).start()

    def expire_tokens(campaign, host):
        google.expire_tokens()
        bed.cut_connections()

    faults = {
        "kill a pod by eviction": lambda campaign, host: bed.evict(kube.namespace, pod(host)["name"]),
        "kill a pod, and end the watches for its return": evict_and_end_watches,
        "kill a pod's processes": kill_processes,
        "lose the notebook": Campaign.kill_notebook,
        "cut the tunnel": lambda campaign, host: bed.cut_connections(),
        "delay the tunnel": delay,
        "expire the tokens": expire_tokens,
        "restart the API server": lambda campaign, host: bed.restart_api_server(),
    }
    with GoogleCloud(tmp_path, bed, kube.namespace) as google:
        for name, value in google.variables.items():
            monkeypatch.setenv(name, value)
        tpu_nb.connect(google.target).provision("v5e-8", scale_to_zero=False, workdir=None)
        folder, seed = google.bucket("runs") / "campaign", request.config.getoption("--seed")
        run(request, Campaign(google.target, kube.namespace, "gs://runs", folder, faults, seed), len(faults))
    eventually(lambda: not kube.running())
