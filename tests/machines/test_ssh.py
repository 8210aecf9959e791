"""What only `ssh://` does. The behaviour suite has the rest."""

import contextlib
import socket
import subprocess
import urllib.request

import psutil
import pytest

import tpu_nb
from tests.machines.software import MINOR
from tests.places import CPU, HOST, SHARDED, eventually, read_until, ssh_place, write_wheel
from tests.stand_ins.metadata_server import slice_attributes
from tpu_nb._model.spec import version_of
from tpu_nb._protocol import wire
from tpu_nb.errors import HostLost, SliceBusy, SliceUnavailable, TpuError, WaitTimeout

core = pytest.mark.core_on_machines
SLEEP = "import time; print('up'); time.sleep(600)"


@pytest.fixture
def pair(yard):
    with ssh_place(yard, 0, 1) as place:
        yield place


def make_slice(machines, accelerator, generation, **variables):
    for worker, machine in enumerate(machines):
        machine.give_chips(generation)
        machine.metadata.attributes = slice_attributes(
            accelerator, [it.address for it in machines], worker, **variables
        )


def running(job):
    assert next(iter(job.logs(follow=True))).text == "up"
    return job


@core
def test_a_job_outlives_ssh_and_its_notebook_and_leaves_no_process(pair, yard, capsys):
    tpu = pair.slice(None, name="night", env={"A_TOKEN": "hush"})
    tpu.run(HOST + SHARDED + "import socket, subprocess\nname = socket.gethostname()")
    tpu.run("subprocess.run('env -i setsid sleep 600 &', shell=True);")
    assert "simulated on CPUs" in repr(pair.cluster) and "no TPU chips" in str(pair.cluster)
    token = (yard.machines[0].home / ".tpu_nb/machine/jobs/night/token").read_text()
    words = str([it.info for it in psutil.process_iter(["cmdline"]) if "pytest" not in str(it.info)])
    assert "keeper.zip" in words and token not in words and "A_TOKEN=hush" not in words
    yard.machines[0].cut_ssh()
    other = pair.kernel("print(cluster.slice(name='night', workdir=None).pull('name', each=True))")
    assert other.stdout.read() == "['vm0', 'vm1']\n"

    with pytest.raises(SliceBusy, match=r"(?s)one job at a time.*'night'.*cancel\(\)"):
        pair.slice(None).run("pass")
    queued = pair.slice(None, init_jax=False).submit("answer = 42", outputs="answer")
    assert queued.status == "queued" and "Your live job 'night' holds" in capsys.readouterr().err
    tpu.stop()
    assert queued.result() == {"answer": 42}
    eventually(lambda: not pair.leftovers(), timeout=5)
    assert not list((yard.machines[1].home / ".tpu_nb/machine/guests").glob("[!.]*"))
    assert not any(machine.metadata.asked for machine in yard.machines)


@core
def test_a_machine_with_only_python_3_10_gets_what_it_needs_once(yard, capsys):
    said = yard.machines[3].login("python3 -V; python3 -m ensurepip 2>&1", stdout=subprocess.PIPE).communicate()[0]
    assert "Python 3.10" in said and "No module named ensurepip" in said
    with ssh_place(yard, 3) as place:
        code = "import sys, IPython; found = '{}.{}'.format(*sys.version_info), IPython.__file__"
        minor, file = place.slice(None, init_jax=False).submit(code, outputs="found").result()["found"]
        assert minor == MINOR and file.startswith("/home/researcher/.tpu_nb/machine/packages/")
        offline = {"UV_PYTHON_DOWNLOADS": "never"}
        again = place.slice(None, init_jax=False, env=offline).submit(f"{code}\n!ipython --version", outputs="found")
        assert again.result() == {"found": (minor, file)}
        assert {line.text for line in again.logs(grep=r"^\d|install")} == {version_of("ipython")}


def test_a_python_that_cannot_be_brought_says_why(yard):
    with ssh_place(yard) as place:
        cluster = tpu_nb.connect("ssh://colleague@vm3")
        with pytest.raises(SliceUnavailable, match=r"(?s)Host 0 was not started: it has no Python 3.*package index"):
            cluster.slice(workdir=None, env={"PIP_FIND_LINKS": "/nowhere"}).run("pass")
        assert not cluster.jobs() and not place.leftovers()


def test_named_packages_are_kept_and_files_are_not(pair, yard):
    write_wheel(wheels := yard.folder_for_all("wheels"), "tiny")

    def installs(requirement):
        tpu = pair.slice(None, init_jax=False, pip=[requirement], env={"PIP_FIND_LINKS": wheels})
        job = tpu.submit("from tiny import ANSWER", outputs="ANSWER")
        assert job.result() == {"ANSWER": 42}
        return len(list(job.logs(grep="Successfully installed")))

    file = str(wheels / "tiny-1.0-py3-none-any.whl")
    assert [
        installs("tiny"),
        installs("tiny"),
        installs(f"tiny @ file://{file}"),
        installs(f"tiny @ file://{file}"),
    ] == [2, 0, 2, 2]


@core
@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("Host vm1\n  HostKeyAlias unknown", r"vm1: Host key verification failed.*Run `ssh vm1` once"),
        ("Host vm1\n  HostKeyAlias 10.210.0.10", r"vm1: .*IDENTIFICATION HAS CHANGED"),
        ("Host vm1\n  User tpu-nb", r"vm1: tpu-nb@10.210.0.11: Permission denied.*ssh-add"),
        ("Host vm1\n  Port 23", r"vm1: .*port 23: Connection refused"),
        ("Host vm1\n  ProxyJump tpu-nb@vm2", r"vm1: .*Permission denied"),
    ],
    ids=["unknown key", "changed key", "password", "no sshd", "password at the jump host"],
)
def test_a_failed_login_names_the_host_in_ssh_s_words(pair, yard, config, words, capsys):
    yard.configure(config)
    with pytest.raises(TpuError, match=f"(?s)Cannot reach {words}"):
        tpu_nb.connect("ssh://vm1,vm0")
    cluster = tpu_nb.connect("ssh://vm0,vm1")  # whose records can still be read
    assert "Cannot reach vm1" in capsys.readouterr().err and cluster.jobs() == []
    assert [check.name for check in cluster.check() if not check.ok] == ["Login to vm1"]
    with pytest.raises(TpuError, match=f"(?s)Cannot reach {words}"):
        cluster.slice("v5e-8")


def test_the_users_config_jumps_and_forward_work(pair, yard):
    yard.configure("Host behind\n  HostName 10.210.0.10\n  ProxyJump vm2\n  RequestTTY force\n  RemoteCommand tmux")
    with tpu_nb.connect(" SSH://behind, researcher@10.210.0.11:22,\n").slice(init_jax=False, workdir=None) as tpu:
        tpu.run("import subprocess; subprocess.Popen('python -m http.server 8123 -b 127.0.0.1', shell=True);")
        tpu.run("open('page.txt', 'w').write('served');")
        url = tpu.job.forward(8123)

        def page():
            with contextlib.suppress(OSError):
                return urllib.request.urlopen(f"{url}/page.txt").read()

        assert eventually(page) == b"served"


def test_an_sshd_that_forwards_nothing_is_named(pair, monkeypatch):
    monkeypatch.setattr("tpu_nb._session.live_job.NO_WAY_PATIENCE", 1)
    tpu = tpu_nb.connect("ssh://no-tunnels@vm0").slice(init_jax=False, workdir=None)
    with pytest.raises(SliceUnavailable, match=r"(?s)administratively prohibited.*AllowTcpForwarding"):
        tpu.run("pass")
    assert tpu.submit("a = 1", outputs="a").result() == {"a": 1}


@core
def test_chips_shape_and_order_come_from_the_machines(pair, yard):
    make_slice(yard.machines[:2], "v4-16", "v4")
    cluster = tpu_nb.connect("ssh://vm1,vm0")
    with cluster.slice(init_jax=False, workdir=None) as tpu:
        tpu.run("import os, socket; found = socket.gethostname(), os.environ['JAX_PLATFORMS']")
        assert tpu.pull("found", each=True) == [("vm0", "tpu,cpu"), ("vm1", "tpu,cpu")]
        assert repr(tpu) == "<Slice v4-16 on ssh://vm1,vm0>"
        assert [job.name for job in tpu_nb.connect("ssh://vm0,vm1").jobs()] == [tpu.job.name]
    with pytest.raises(
        SliceUnavailable, match=r'v5e-8 has 2 hosts of 4 chips, but .* is v4-16.*cluster.slice\("v4-16"\)'
    ):
        cluster.slice("v5e-8")
    for target, words in [
        ("vm0", r"one of the 2 hosts of a v4-16.*worker 1 \(10.210.0.11\)"),
        ("vm0,vm2", "vm0 has 4 v4 chips, and vm2 has no chips"),
        ("vm2,10.210.0.12", "same machine"),
    ]:
        with pytest.raises(SliceUnavailable, match=words):
            tpu_nb.connect(f"ssh://{target}").slice()


def test_slices_that_were_made_apart_are_joined(ssh, yard):
    make_slice(yard.machines[:2], "v5p-16", "v5p")
    make_slice(yard.machines[2:], "v5p-16", "v5p")
    with tpu_nb.connect("ssh://vm3,vm0,vm2,vm1").slice(init_jax=False, workdir=None) as tpu:
        tpu.run("""
            from os import environ, uname
            found = uname().nodename, environ["MEGASCALE_SLICE_ID"], environ["MEGASCALE_COORDINATOR_ADDRESS"]
        """)
        expected = [
            (name, number, "10.210.0.12:8080")
            for name, number in zip(["vm2", "vm3", "vm0", "vm1"], "0011", strict=True)
        ]
        assert (tpu.num_slices, tpu.pull("found", each=True)) == (2, expected)


@pytest.mark.parametrize("user", ["researcher", "colleague"])
def test_a_process_that_holds_the_chips_is_named_and_left_alone(pair, yard, user):
    make_slice(yard.machines[:2], "v4-16", "v4")
    tpu = tpu_nb.connect(pair.target).slice(init_jax=False, workdir=None)
    first, second = running(tpu.submit(SLEEP)), tpu.submit("pass")
    (script := yard.shared / "train.py").write_text(
        "import fcntl, os\nchip, lock = open('/dev/vfio/2'), open('/tmp/libtpu_lockfile', 'w')\n"
        "fcntl.lockf(lock, fcntl.LOCK_EX); print('held', flush=True); input(); os.unlink(lock.name)"
    )
    holder = yard.machines[1].login(f"python3 {script} --key=hush", user, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    read_until(holder, "held")
    first.cancel()
    named = rf"its chips are held by process \d+ \(python3 \S+train.py\) of {user}"
    with pytest.raises(WaitTimeout, match=f"On host 1: Waiting, because {named}"):
        second.wait(timeout=3)
    second.cancel()
    with pytest.raises(SliceBusy, match=f"On vm1, {named}"):
        tpu.run("pass")
    assert holder.communicate("\n") and holder.returncode == 0
    assert tpu.submit("pass").result() == {}


def test_a_job_of_another_user_or_another_list_holds_the_machine(pair):
    running(pair.slice(None, init_jax=False).submit(SLEEP, name="theirs"))
    for target in ("ssh://colleague@vm0,colleague@vm1", "ssh://vm2,vm1"):
        with pytest.raises(SliceBusy, match=r"is held by detached job 'theirs' of \S+, on ssh://vm0,vm1"):
            tpu_nb.connect(target).slice(workdir=None).submit("pass")
        assert "held by detached job 'theirs'" in str(tpu_nb.connect(target))


def test_the_hubs_port_answers_only_to_the_secret(pair, yard):
    tpu = pair.slice(None, init_jax=False)
    tpu.run("a = 1")
    record = pair.cluster._backend._record(tpu.job._info)
    stranger = yard.machines[2].network.inside(lambda: socket.create_connection(("10.210.0.10", record["port"])))
    with stranger, pytest.raises(wire.SecretRefused):
        wire.prove(stranger, "a guess")
    with pytest.raises(ConnectionRefusedError):  # it is shut once all hosts have come
        yard.machines[2].network.inside(lambda: socket.create_connection(("10.210.0.10", record["door"])))
    assert tpu.pull("a") == 1


@pytest.mark.parametrize("host", [0, pytest.param(1, marks=core)])
def test_a_reboot_fails_the_job_and_says_so(pair, yard, host):
    tpu = pair.slice(None, init_jax=False)
    job = running(tpu.submit(SLEEP, retries=2))
    yard.machines[host].reboot()
    with pytest.raises(HostLost, match=f"Host {host} was lost: .*machine restarted") as caught:
        job.wait(timeout=60)
    assert caught.value.hosts == [host] and next(iter(job.logs())).text == "up"
    eventually(lambda: not pair.leftovers())
    assert tpu.submit("pass").result() == {}


def test_a_machine_that_shuts_down_lets_the_code_save(pair, yard):
    code = "import signal, sys\nsignal.signal(signal.SIGTERM, lambda *_: (print('saved'), sys.exit()))\n" + SLEEP
    job = running(pair.slice(None, init_jax=False).submit(code))
    eventually(lambda: len(list(job.logs())) == 2)
    [keeper] = [it for it in yard.machines[1].processes() if "follow" in it.cmdline()]
    keeper.terminate()
    with pytest.raises(HostLost, match="Host 1 was lost: its machine is shutting down"):
        job.wait(timeout=60)
    assert len(list(job.logs(grep="saved"))) == 2


def test_machines_that_cannot_reach_each_other_say_so(pair, yard):
    network = yard.machines[1].network
    network.ip(
        *(
            f"rule add to {it} ipproto tcp dport 1024-65000 sport 1024-65000 prohibit"
            for it in ("10.210.0.10", "198.51.100.10")
        )
    )
    try:
        with pytest.raises(SliceUnavailable, match=r"On vm1: It cannot reach host 0 on TCP port .*10.210.0.10"):
            pair.slice(None).run("pass")
    finally:
        network.ip("rule delete prohibit", "rule delete prohibit")
    assert not pair.cluster.jobs()


def test_storage_says_what_is_missing(pair, yard):
    def submit(**options):
        return pair.slice(None, init_jax=False, **options).submit("pass")

    for options, words in [
        ({"storage": "~/runs"}, "do not share /home/researcher/runs.*vm0 writes.*vm1"),
        ({"storage": "/var/runs"}, "vm0 cannot write to /var/runs .Permission denied"),
        ({"mounts": {"data": "/nowhere"}}, "there is no /nowhere on vm0, vm1"),
    ]:
        with pytest.raises(SliceUnavailable, match=words):
            submit(**options)
    with pytest.raises(HostLost, match="could not mount gs://missing: Error: bucket does not exist"):
        submit(storage="gs://missing").wait()
    (yard.machines[1].folder / "bin/gcsfuse").unlink()
    with pytest.raises(SliceUnavailable, match="gs://runs needs gcsfuse, which is missing on vm1"):
        tpu_nb.connect(pair.target).slice(storage="gs://runs", workdir=None).run("pass")


@core
def test_options_of_kubernetes_are_refused_by_name(pair):
    options = {"image": "a:1", "queue": "q", "service_account": "a", "network": "host", "patch": print}
    for name, value in options.items():
        with pytest.raises(TpuError, match=f"Only Kubernetes has {name}="):
            pair.cluster.slice(**{name: value})
    with pytest.raises(TpuError, match="Only Kubernetes has claims"):
        pair.cluster.slice(storage="pvc://claim")
    with pytest.raises(TpuError, match="Only Kubernetes has namespace="):
        tpu_nb.connect(pair.target, namespace="team")
    with pytest.raises(TpuError, match="submit_ray needs KubeRay"):
        pair.slice(None).submit_ray("pass")
    assert pair.cluster.provision("v6e-8", capacity="spot", workdir=None).shape.hosts == 2


def test_a_sweep_takes_turns(pair):
    tpu = pair.slice(None, init_jax=False, env=CPU)
    tpu.sweep("y = 6 // x", {"x": [1, 0, 2, 3]}, name="turns", outputs=["y"], parallel=2)
    results = tpu_nb.connect(pair.target).sweep("turns").results()
    assert [(it["status"], it.get("y")) for it in results] == [
        ("succeeded", 6),
        ("failed", None),
        ("succeeded", 3),
        ("succeeded", 2),
    ]


@pytest.mark.parametrize(
    "text", ["", " , ", "-oProxyCommand=x", "a;b", "a:0", "a:99999", "a/b", "me:hush@a", "a," * 513]
)
def test_what_names_no_machine_is_refused_before_ssh_runs(text, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(TpuError, match="ssh://") as caught:
        tpu_nb.connect(f"ssh://{text}")
    assert "hush" not in str(caught.value)
