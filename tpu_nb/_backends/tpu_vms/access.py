"""Logging in to a TPU VM: our key, its host key, and the ways to its address."""

from __future__ import annotations

import contextlib
import functools
import re
import secrets
import shlex
import shutil
import subprocess
import threading
import time
from pathlib import Path
from urllib.parse import quote

from tpu_nb._backends.google import GoogleError, Json
from tpu_nb._backends.machines.ssh import Login
from tpu_nb._backends.tpu_vms.api import TpuApi
from tpu_nb._backends.tpu_vms.groups import endpoints_of, short_name
from tpu_nb._keeper.store import home, locked, make_private
from tpu_nb._transport.stream import Unreachable
from tpu_nb.errors import TpuError

# The same for everybody, since the jobs' records lie in its home. OS Login has its own names.
USER = "tpu-nb"
_FRESH = 2.0  # seconds for which one reading of a node serves all its workers
_KEY_LIFETIME = 24 * 3600  # in OS Login, where it is renewed hourly
_HOST_KEY = re.compile(r"[A-Za-z0-9+/]+=*")


class SliceGone(TpuError):
    """These VMs will never answer again."""


class Access:
    def __init__(self, api: TpuApi) -> None:
        self._api = api
        self._folder = home() / "ssh"
        self._turn = threading.RLock()
        self._read: dict[str, tuple[float, Json, str, list[dict[str, str]]]] = {}  # by node
        self._imported: tuple[float, str] | None = None  # when, and as which user
        self.key_given = -float("inf")  # when one was last given out, which then takes a while to spread

    def first_metadata(self) -> dict[str, str]:
        """For a new node, which then needs no update."""
        return {} if self.uses_os_login({}) else {"ssh-keys": self._key_line()}

    def may_hold_jobs(self, node: Json) -> bool:
        """Merely to look, we give no key to a VM on which tpu_nb has never been."""
        return self.uses_os_login(node) or any(line.startswith(f"{USER}:") for line in _keys_of(node))

    def uses_os_login(self, node: Json) -> bool:
        setting = node.get("metadata", {}).get("enable-oslogin") or self._project_metadata.get("enable-oslogin", "")
        return setting.strip().lower() in ("true", "y", "yes", "1")

    def logins(self, known: Json, worker: int) -> list[Login]:
        name = short_name(known)
        node, user, attributes = self._look_up(known)
        if worker >= len(endpoints_of(node)):
            raise Unreachable(f"Google lists no address for worker {worker} of {name}.\nTry again in a minute.")
        endpoint, own = endpoints_of(node)[worker], attributes[worker]
        options = {
            "IdentityFile": _quoted(self._key()),
            "IdentitiesOnly": "yes",
            "UserKnownHostsFile": _quoted(self._hosts_file(name)),
            "GlobalKnownHostsFile": "none",
            "HostKeyAlias": f"worker-{worker}",
            "StrictHostKeyChecking": "yes",
            "CheckHostIP": "no",
            "UpdateHostKeys": "no",
        }
        flags = tuple(f"-o{option}={value}" for option, value in options.items())
        external, internal = endpoint.get("accessConfig", {}).get("externalIp"), endpoint["ipAddress"]
        has_iap = bool(shutil.which("gcloud") and re.fullmatch(r"[a-z][-a-z0-9]*", own.get("hostname", "")))
        hint = self._ways_in(name, bool(external), has_iap)
        logins = [Login(f"{user}@{address}", flags, hint) for address in filter(None, [external, internal])]
        if has_iap:
            place = [f"--project={self._api.project}", f"--zone={self._api.zone}", "--verbosity=error"]
            tunnel = shlex.join(
                ["gcloud", "compute", "start-iap-tunnel", own["hostname"], "22", "--listen-on-stdin", *place]
            )
            logins.append(Login(f"{user}@{own['hostname']}", (*flags, f"-oProxyCommand={tunnel}"), hint))
        return logins

    def _look_up(self, known: Json) -> tuple[Json, str, list[dict[str, str]]]:
        name = short_name(known)
        with self._turn:
            if (read := self._read.get(name)) and time.monotonic() - read[0] < _FRESH and _is_same(read[1], known):
                return read[1:]
            node = self._api.node(name)
            if not node or not _is_same(node, known) or node["state"] in ("PREEMPTED", "TERMINATED", "DELETING"):
                raise SliceGone(f"TPU VM {name} is gone, and its disks with it. cluster.provision(...) makes another.")
            if node["state"] != "READY":
                raise Unreachable(f"TPU VM {name} is {node['state'].lower()}.\nTry again once it is ready.")
            user, attributes = self._admit_our_key(node), self._pin_host_keys(node)
            self._read[name] = time.monotonic(), node, user, attributes
            return node, user, attributes

    def _admit_our_key(self, node: Json) -> str:
        if self.uses_os_login(node):
            return self._import_key()
        if (line := self._key_line()) not in _keys_of(node):
            metadata = {**node.get("metadata", {}), "ssh-keys": "\n".join([*_keys_of(node), line])}
            try:
                self._api.set_metadata(short_name(node), metadata)
            except GoogleError as error:
                if error.status == 409:
                    raise Unreachable(
                        f"Somebody else is changing {short_name(node)}.\nTry again in a minute."
                    ) from None
                raise
            self.key_given = time.monotonic()
        return USER

    def _import_key(self) -> str:
        if not self._imported or time.monotonic() - self._imported[0] > 3600:
            google = self._api.google
            key = {"key": self._public_key(), "expirationTimeUsec": str(int((time.time() + _KEY_LIFETIME) * 1e6))}
            path = f"users/{quote(google.email(), safe='@')}:importSshPublicKey"
            accounts = google.call("POST", "oslogin", path, key, projectId=google.project)["loginProfile"][
                "posixAccounts"
            ]
            self.key_given = time.monotonic()
            self._imported = self.key_given, max(accounts, key=lambda it: it.get("primary", False))["username"]
        return self._imported[1]

    def _pin_host_keys(self, node: Json) -> list[dict[str, str]]:
        name = short_name(node)
        try:
            attributes = self._api.guest_attributes(name)
        except GoogleError as error:
            if error.status == 404:
                attributes = []
            else:
                raise TpuError(
                    f"Google will not give the host keys of {name}, so tpu_nb cannot know that it reaches the right "
                    f"machines: {error.said}\nHave the policy compute.disableGuestAttributesAccess lifted. Or log in "
                    'to each VM once by hand, and connect with "ssh://HOST,HOST".'
                ) from None
        keys = [it.get("ssh-ed25519", "").strip() for it in attributes]
        if len(keys) < len(endpoints_of(node)) or not all(map(_HOST_KEY.fullmatch, keys)):
            raise Unreachable(f"The VMs of {name} have not yet published their host keys.\nTry again in a minute.")
        make_private(self._folder)
        partial = self._folder / f"partial-{secrets.token_hex(4)}"
        partial.write_text("".join(f"worker-{worker} ssh-ed25519 {key}\n" for worker, key in enumerate(keys)))
        partial.replace(self._hosts_file(name))
        return attributes

    def _ways_in(self, name: str, has_external: bool, has_iap: bool) -> str:
        place = f"--project={self._api.project} --zone={self._api.zone}"
        outside = "a firewall rule that admits this machine to port 22 of its external address"
        if not has_external:
            outside = f"an external address (gcloud compute tpus tpu-vm update {name} {place} --no-internal-ips)"
        gcloud = "gcloud signed in" if has_iap else "gcloud installed here"
        return (
            f"Any of these would give a route: {outside}; a notebook in the same VPC, as in Workbench; or IAP, with "
            f"{gcloud}, roles/iap.tunnelResourceAccessor, and a firewall rule that admits 35.235.240.0/20 to port 22."
        )

    @functools.cached_property
    def _project_metadata(self) -> dict[str, str]:
        with contextlib.suppress(GoogleError):  # TPU roles alone do not show it
            project = self._api.google.call("GET", "compute", f"projects/{self._api.project}")
            return {it["key"]: it.get("value", "") for it in project.get("commonInstanceMetadata", {}).get("items", ())}
        return {}

    def _hosts_file(self, node: str) -> Path:
        return self._folder / f"hosts-{self._api.project}-{self._api.zone}-{node}"

    def _key(self) -> Path:
        make_private(self._folder)
        with locked(self._folder / ".lock"):
            if not (key := self._folder / "key").with_suffix(".pub").exists():
                if not (program := shutil.which("ssh-keygen")):
                    raise TpuError("There is no `ssh-keygen` on this machine's PATH. Install OpenSSH's client.")
                key.unlink(missing_ok=True)
                subprocess.run([program, "-q", "-t", "ed25519", "-N", "", "-C", USER, "-f", key], check=True)
        return key

    def _public_key(self) -> str:
        return self._key().with_suffix(".pub").read_text().strip()

    def _key_line(self) -> str:
        return f"{USER}:{self._public_key()}"


def _keys_of(node: Json) -> list[str]:
    return [line.strip() for line in node.get("metadata", {}).get("ssh-keys", "").splitlines() if line.strip()]


def _is_same(node: Json, other: Json) -> bool:
    return all(node.get(field) == other.get(field) for field in ("id", "createTime"))


def _quoted(path: Path) -> str:
    """As ssh reads an option's value."""
    return '"' + re.sub(r'(["\\])', r"\\\1", str(path)).replace("%", "%%") + '"'
