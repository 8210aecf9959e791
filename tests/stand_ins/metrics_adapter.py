"""A stand-in for Managed Prometheus and Google's metrics adapter. It runs in a pod, where the real HPA asks it.

It scrapes just what the namespace's PodMonitorings name, and gives each gauge the name that Google's adapter does.
"""

import json
import re
import ssl
import sys
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit
from urllib.request import Request, urlopen

API = "custom.metrics.k8s.io/v1beta2"
ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def items(path):
    request = Request(
        f"https://10.96.0.1{path}", headers={"Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}"}
    )
    return json.load(urlopen(request, context=ssl.create_default_context(cafile=ACCOUNT / "ca.crt")))["items"]


def values(namespace, metric, selector):
    gauge = re.fullmatch(r"prometheus\.googleapis\.com\|(.+)\|gauge", metric)[1]
    for scraping in items(f"/apis/monitoring.googleapis.com/v1/namespaces/{namespace}/podmonitorings"):
        chosen = ",".join([selector, *map("=".join, scraping["spec"]["selector"]["matchLabels"].items())])
        [endpoint] = scraping["spec"]["endpoints"]
        for pod in items(f"/api/v1/namespaces/{namespace}/pods?labelSelector={quote(chosen)}"):
            [port] = (it for it in pod["spec"]["containers"][0]["ports"] if it.get("name") == endpoint["port"])
            if any(it["type"] == "Ready" and it["status"] == "True" for it in pod["status"].get("conditions", ())):
                text = urlopen(f"http://{pod['status']['podIP']}:{port['containerPort']}{endpoint['path']}").read()
                [line] = (it for it in text.decode().splitlines() if re.match(f"{gauge}[{{ ]", it))
                yield {
                    "describedObject": {"kind": "Pod", "namespace": namespace, "name": pod["metadata"]["name"]},
                    "metric": {"name": metric},
                    "timestamp": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
                    "value": line.split()[-1],
                }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        if asked := re.fullmatch(rf"/apis/{API}/namespaces/(.+)/pods/\*/(.+)", unquote(url.path)):
            found = list(values(*asked.groups(), parse_qs(url.query)["labelSelector"][0]))
            answer = {"kind": "MetricValueList", "apiVersion": API, "metadata": {}, "items": found}
        elif url.path == f"/apis/{API}":
            pods = {
                "name": "pods/*",
                "singularName": "",
                "namespaced": True,
                "kind": "MetricValueList",
                "verbs": ["get"],
            }
            answer = {"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": API, "resources": [pods]}
        else:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


if __name__ == "__main__":
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*sys.argv[1:])
    server = ThreadingHTTPServer(("", 8443), Handler)
    server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    server.serve_forever()
