"""The ways to a GKE cluster's API server."""

from __future__ import annotations

import base64
import tempfile
import weakref
from pathlib import Path

from kubernetes import client

from tpu_nb._backends.google import Google, Json
from tpu_nb._backends.kubernetes.api import Api
from tpu_nb._plans import ClusterName
from tpu_nb.errors import TpuError


def endpoints(cluster: Json, where: ClusterName, google: Google, namespace: str) -> list[Api]:
    """The best first. The DNS endpoint answers from anywhere, but authorized networks may block the IP endpoint."""
    config = cluster.get("controlPlaneEndpointsConfig", {})
    dns, found = config.get("dnsEndpointConfig", {}), []
    if dns.get("allowExternalTraffic"):
        found.append(_api(dns["endpoint"], None, google, namespace))
    if cluster.get("endpoint") not in (None, "", dns.get("endpoint")) and _ip_enabled(config):
        found.append(_api(cluster["endpoint"], cluster["masterAuth"]["clusterCaCertificate"], google, namespace))
    if not found and dns.get("endpoint"):  # which may still answer from inside Google Cloud
        found.append(_api(dns["endpoint"], None, google, namespace))
    if not found:
        raise TpuError(f"Cluster {where.cluster} has no endpoint yet ({cluster.get('status')}). Try again in a minute.")
    if not dns.get("allowExternalTraffic"):
        command = open_dns_command(where)
        found[0].advice = f"Its admin opens the DNS endpoint, which works from anywhere, with: {command}"
    # One call tells whether the DNS endpoint admits this account, for which it needs a right of its own.
    if len(found) > 1:
        try:
            found[0].get("/version")
        except TpuError:
            found.reverse()
    return found


def open_dns_command(where: ClusterName) -> str:
    return f"gcloud container clusters update {where.cluster} {where.flags} --enable-dns-access"


def _ip_enabled(config: Json) -> bool:
    return "ipEndpointsConfig" not in config or bool(config["ipEndpointsConfig"].get("enabled"))


def _api(address: str, certificate: str | None, google: Google, namespace: str) -> Api:
    """With no certificate, the system's authorities vouch for the server."""
    settings = client.Configuration(host=f"https://{address}")
    if certificate:
        with tempfile.NamedTemporaryFile(prefix="tpu_nb-", suffix=".crt", delete=False) as file:
            file.write(base64.b64decode(certificate))
        settings.ssl_ca_cert = file.name
        weakref.finalize(settings, Path(file.name).unlink, missing_ok=True)
    return Api(settings, namespace, google.token)
