"""Real sshd servers, each with its own network, processes, home, /tmp and /dev.

`ssh` on the PATH of `Yard.variables` is the real one, run in one more namespace that has a route to them all, with
a config file of the tests' own. Chips are only entries in a machine's sysfs, and JAX runs on CPUs.
"""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.machines import software
from tests.machines.networks import Network
from tests.stand_ins import metadata_server
from tests.testbed import install
from tests.testbed.util import CHECKOUT, run, wait_for

USER = "researcher"
USERS = {USER: 1500, "tpu-nb": 1501, "sa_1234": 1502, "colleague": 1503, "no-tunnels": 1504}
DEVICES = {"v4": "0x005e", "v5e": "0x0063", "v5p": "0x0062", "v6e": "0x006f", "tpu7x": "0x0076"}
_SSHD = """
HostKey /etc/ssh/key
PidFile none
UsePAM no
StrictModes no
MaxStartups 100
SetEnv {variables}
Match User no-tunnels
    AllowTcpForwarding no
"""


class Machine:
    def __init__(self, yard, number):
        self.name, self._yard = f"vm{number}", yard
        self.address, self.external = f"10.210.0.{10 + number}", f"198.51.100.{10 + number}"
        self.is_bare = number == 3  # it has only Python 3.10
        self.folder = yard.folder / self.name
        self.home = self.home_of(USER)
        self.network = Network()
        self.metadata = self.network.inside(metadata_server.MetadataServer)
        self._process = None
        yard.office.ip(
            f"link add {self.name} type veth peer name eth0 netns {self.network.path}",
            f"link set {self.name} master lan up",
        )
        self.network.ip(*(f"address add {it}/24 dev eth0" for it in (self.address, self.external)), "link set eth0 up")
        for name in ("pci", "ssh", "bin"):
            (self.folder / name).mkdir(parents=True)
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / "ssh/key")
        self.host_key = (self.folder / "ssh/key.pub").read_text().split()[1]
        for user, uid in USERS.items():
            (self.home_of(user) / ".ssh").mkdir(parents=True)
            os.chown(self.home_of(user), uid, uid)
        (self.home / ".bashrc").write_text("printf 'Welcome.\\nNo line ending'\n")
        self.reset()

    def home_of(self, user):
        return self.folder / "home" / user

    def reset(self):
        """What it has brought and installed stays."""
        for user in USERS:
            shutil.rmtree(self.home_of(user) / ".tpu_nb/machine/jobs", ignore_errors=True)
            self.admit(user, [self._yard.public_key] if user in (USER, "colleague", "no-tunnels") else [])
        self.give_chips(None)
        self.metadata.reset()
        for name in ("gcsfuse", "fusermount3"):
            (self.folder / "bin" / name).unlink(missing_ok=True)
            shutil.copy(CHECKOUT / "tests/stand_ins/gcsfuse.sh", self.folder / "bin" / name)

    def admit(self, user, keys):
        (self.home_of(user) / ".ssh/authorized_keys").write_text("".join(f"{key}\n" for key in keys))

    def give_chips(self, generation, count=4):
        for old in (self.folder / "pci").iterdir():
            shutil.rmtree(old)
        functions = (
            {f"0000:00:{4 + n:02}.{f}": DEVICES[generation] for n in range(count) for f in "01"} if generation else {}
        )
        for name, device in {"0000:00:03.0": "0x0042", **functions}.items():  # the first is Google's network card
            (self.folder / "pci" / name).mkdir()
            (self.folder / "pci" / name / "class").write_text("0xff0000\n")  # which Gloo reads
            (self.folder / "pci" / name / "vendor").write_text("0x1ae0\n")
            (self.folder / "pci" / name / "device").write_text(f"{device}\n")

    def boot(self):
        yard = self._yard
        python = yard.old_python if self.is_bare else Path(sys.prefix)
        variables = {
            "PATH": f"/run/bin:{python}/bin:/usr/bin:/bin",
            "GCE_METADATA_IP": f"127.0.0.1:{self.metadata.server_port}",
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": yard.wheels,
            "UV_PYTHON_DOWNLOADS_JSON_URL": (yard.mirror / "builds.json").as_uri(),
            "STAND_IN_BUCKETS": yard.buckets,
        }
        words = " ".join(f'"{name}={value}"' for name, value in variables.items())
        (self.folder / "ssh/sshd_config").write_text(_SSHD.format(variables=words))
        isolate = (
            "setpriv --pdeathsig KILL nsenter --net={} unshare --mount --uts --ipc --pid --kill-child --mount-proc"
        )
        command = [*isolate.format(self.network.path).split(), "sh", "-ec", self._boot_script(python)]
        with open(self.folder / "log", "a") as log:
            start = yard.parent.submit(subprocess.Popen, command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            self._process = start.result()
        wait_for(self._listens, f"the sshd of {self.name}")

    def power_off(self):
        if self._process:
            [first] = psutil.Process(self._process.pid).children()
            first.kill()  # and the kernel ends all others
            self._process.wait()
            self._process = None

    def reboot(self):
        self.power_off()
        self.boot()

    def set_link(self, state):
        self._yard.office.ip(f"link set {self.name} {state}")

    def processes(self):
        """But for its own."""
        found = psutil.Process(self._process.pid).children(recursive=True)[1:] if self._process else []
        return [it for it in found if (words := _command(it)) and not words.startswith(("sshd", "/usr/sbin/sshd"))]

    def cut_ssh(self):
        [first] = psutil.Process(self._process.pid).children()
        for process in min(first.children(), key=psutil.Process.create_time).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.name().startswith("sshd"):
                    process.kill()

    def as_root(self, *command, **options):
        [first] = psutil.Process(self._process.pid).children()
        variables = {
            "PATH": f"{self._yard.old_python}/bin:/usr/bin:/bin",
            "GCE_METADATA_IP": f"127.0.0.1:{self.metadata.server_port}",
        }
        return run("nsenter", f"--target={first.pid}", "-m", "-n", "-p", "-u", "-i", *command, env=variables, **options)

    def login(self, command, user=USER, **options):
        return subprocess.Popen([self._yard.ssh, f"{user}@{self.name}", command], text=True, **options)

    def _listens(self):
        assert self._process.poll() is None, (self.folder / "log").read_text()
        with self.network.inside(socket.socket) as probe:
            return probe.connect_ex(("127.0.0.1", 22)) == 0

    def _boot_script(self, python):
        yard, own = self._yard, shlex.quote(str(self.folder))
        seen = {yard.shared, yard.wheels, yard.mirror, yard.old_python, python}
        seen |= set() if self.is_bare else {Path(sys.base_prefix)}
        seen = sorted(path for path in seen if path.parts[1] != "usr")
        hidden = {"/root", "/home", "/tmp", "/var/log", *(f"/{path.parts[1]}" for path in seen)}
        lines = [
            f"hostname {self.name}",
            "mount -t tmpfs -o mode=755 none /run; mkdir -p /run/sshd /run/bin /run/own /run/dev",
            f"mount --bind {own} /run/own; mount --rbind /dev /run/dev",
            *(f"mkdir /run/{n}; mount --bind {shlex.quote(str(path))} /run/{n}" for n, path in enumerate(seen)),
            *(f"mount -t tmpfs -o mode={1777 if it == '/tmp' else 755} none {it}" for it in [*sorted(hidden), "/dev"]),
            "mkdir /dev/vfio /dev/shm; chmod 1777 /dev/shm; ln -s /proc/self/fd /dev/fd",
            "for n in 0 1 2 3; do touch /dev/vfio/$n; chmod 666 /dev/vfio/$n; done",
            "for it in null zero random urandom tty; do touch /dev/$it; mount --bind /run/dev/$it /dev/$it; done",
            "for name in /run/own/home/*; do mkdir /home/${name##*/}; mount --bind $name /home/${name##*/}; done",
            *(f"mkdir -p {(it := shlex.quote(str(path)))}; mount --bind /run/{n} {it}" for n, path in enumerate(seen)),
            "mount --bind /run/own/bin /run/bin; mount --bind /run/own/ssh /etc/ssh",
            "mount -t tmpfs -o mode=755 none /sys/bus; mkdir -p /sys/bus/pci/devices",
            "mount --bind /run/own/pci /sys/bus/pci/devices",
            "cp /etc/passwd /run/passwd",
            *(f"echo '{user}:*:{uid}:{uid}::/home/{user}:/bin/bash' >> /run/passwd" for user, uid in USERS.items()),
            "mount --bind /run/passwd /etc/passwd",
            *(["for it in /usr/bin/python3.*; do [ ! -f $it ] || mount --bind /dev/null $it; done"] * self.is_bare),
            "cd /; env -i /usr/sbin/sshd -D -e & wait",
        ]
        return "\n".join(lines)


class Yard:
    def __init__(self):
        software.install_openssh()
        self.old_python, self.wheels, self.mirror = software.old_python(), software.wheels(), software.python_mirror()
        self.folder = Path(tempfile.mkdtemp(prefix="yard-", dir=install.CACHE))
        self.shared = self.folder / "shared"  # at the same path on all machines, as a file server's
        self.buckets = self.shared / "buckets"
        self.parent = ThreadPoolExecutor(1)  # the machines die with the thread that started them
        self.office = Network()
        self.office.ip("link add lan type bridge", "address add 10.210.0.1/24 dev lan", "link set lan up")
        self.office.ip("address add 198.51.100.1/24 dev lan")
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / "key")
        self.public_key = (self.folder / "key.pub").read_text().strip()
        self.machines = [Machine(self, number) for number in range(4)]
        self.ssh = self.folder / "bin/ssh"
        self.variables = {"PATH": f"{self.ssh.parent}:{os.environ['PATH']}"}
        self.reset()
        for machine in self.machines:
            machine.boot()

    def target(self, *numbers):
        return "ssh://" + ",".join(self.machines[number].name for number in numbers or range(4))

    def reset(self):
        for machine in self.machines:
            machine.reset()
        self.shared.mkdir(exist_ok=True)
        for old in self.shared.iterdir():
            shutil.rmtree(old) if old.is_dir() else old.unlink()
        self.shared.chmod(0o777)
        self.ssh.parent.mkdir(exist_ok=True)
        real = shlex.join(["nsenter", f"--net={self.office.path}", "/usr/bin/ssh", "-F", str(self.folder / "config")])
        self.ssh.write_text(f'#!/bin/sh\nexec {real} "$@"\n')
        # The real one would call Google.
        self.ssh.with_name("gcloud").write_text(
            "#!/bin/sh\necho 'ERROR: (gcloud) You have no active account.' >&2; exit 1\n"
        )
        for script in self.ssh.parent.iterdir():
            script.chmod(0o755)
        self.configure("")
        known = (f"{it.address} ssh-ed25519 {it.host_key}\n" for it in self.machines)
        (self.folder / "known_hosts").write_text("".join(known))

    def configure(self, first):
        """Writes the user's ssh config, with these lines before the usual ones."""
        hosts = "".join(f"Host {it.name}\n  HostName {it.address}\n" for it in self.machines)
        common = f"Host *\n  User {USER}\n  IdentityAgent none\n  UserKnownHostsFile {self.folder}/known_hosts\n"
        (self.folder / "config").write_text(f"{first}\n{hosts}{common}  IdentityFile {self.folder}/key\n")

    def folder_for_all(self, name):
        (folder := self.shared / name).mkdir(parents=True, exist_ok=True)
        for path in (folder, *(it for it in folder.parents if it.is_relative_to(self.shared))):
            path.chmod(0o777)
        return folder

    def leftovers(self):
        """The processes of jobs. An agent goes by itself, soon after its last call."""
        found = (_command(it) for machine in self.machines for it in machine.processes())
        return [words for words in found if words and "tpu_nb._keeper.calls" not in words]

    def close(self):
        for machine in self.machines:
            machine.power_off()
            machine.metadata.close()
            machine.network.close()
        self.office.close()
        self.parent.shutdown()
        shutil.rmtree(self.folder)


def _command(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""
