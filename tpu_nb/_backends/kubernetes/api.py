"""The API server as plain JSON, with every failure translated.

The `kubernetes` client supplies credentials. Its generated models are left out: they take seconds to
import, and seconds more to build for a few thousand nodes.
"""

from __future__ import annotations

import contextlib
import gc
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import urlencode

import urllib3

from tpu_nb._backends.kubernetes import connection, failures
from tpu_nb._manifests import keys
from tpu_nb.errors import TpuError

Item = dict[str, Any]

TIMEOUT = 30.0
CONNECTIONS = 20
_TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1"
_RETRIES = urllib3.Retry(total=2, backoff_factor=0.2, status_forcelist=(429, 502, 503, 504), raise_on_status=False)


def check_namespace(namespace: object) -> str:
    name = str(namespace or "").strip().lower() or "default"
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name):
        raise TpuError(f"{namespace!r} is not a namespace. Those have up to 63 letters, digits and hyphens.")
    return name


class Api:
    """Safe to use from several threads. Keyword arguments are query parameters, under the API's own names."""

    def __init__(
        self, settings: Any, namespace: str, token: Callable[[bool], str] | None = None, proxy_url: str | None = None
    ) -> None:
        """`token` takes the place of the credentials in `settings`. Its argument asks for a new one."""
        self.advice = ""  # for when the server cannot be reached
        self._token = token
        self.settings = settings
        self.namespace = namespace
        self.proxy = connection.proxy_for(settings.host, proxy_url)
        self._pool = connection.pool_manager(settings, self.proxy, CONNECTIONS)

    def path(self, plural: str, api_version: str = "v1") -> str:
        """Of a collection in our namespace."""
        return f"{group_path(api_version)}/namespaces/{self.namespace}/{plural}"

    def user(self) -> str:
        review = self.call("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {"kind": "SelfSubjectReview"})
        return str(review["status"]["userInfo"]["username"])

    def renew_credentials(self) -> bool:
        """For a token that was refused before its time was up. Says whether there is another."""
        return bool(self._token and self._token(True))

    def credentials(self) -> dict[str, str]:
        """As headers. Asking for them renews a token that has expired."""
        if self._token:
            return {"Authorization": f"Bearer {self._token(False)}"}
        try:
            entries = self.settings.auth_settings().values()
        except Exception as error:  # each kind of provider has errors of its own
            raise failures.not_renewed(error) from None
        return {entry["key"]: entry["value"] for entry in entries if entry["value"]}

    def get(self, path: str, **query: object) -> Item:
        return self.call("GET", path, None, **query)

    def find(self, path: str) -> Item | None:
        with contextlib.suppress(failures.NotFound):
            return self.get(path)
        return None

    def items(self, path: str, **query: object) -> list[Item]:
        return self.get(path, **query)["items"] or []

    def call(self, method: str, path: str, body: Item | None = None, **query: object) -> Item:
        with self.stream(method, path, body, query) as response:
            try:
                return _parse(response.read())
            except ValueError:
                raise failures.not_kubernetes(self.settings.host) from None

    def apply(self, path: str, item: Item) -> None:
        """Server-side, which creates what is missing."""
        self.call("PATCH", path, item, fieldManager=keys.US, force="true")

    def await_event(self, path: str, timeout: float, **query: object) -> None:
        """Returns at the first change after `resourceVersion`, or after `timeout` seconds."""
        query |= {"watch": "true", "timeoutSeconds": math.ceil(timeout)}
        with self.stream("GET", path, None, query) as response:
            next(response.stream(), None)

    @contextlib.contextmanager
    def stream(
        self, method: str, path: str, body: Item | None, query: Mapping[str, object], timeout: float = TIMEOUT
    ) -> Iterator[urllib3.BaseHTTPResponse | Any]:
        try:
            response = self._send(method, path, body, query, timeout)
            if response.status == 401 and self.renew_credentials():
                response.drain_conn()
                response = self._send(method, path, body, query, timeout)
            try:
                if response.status >= 300:
                    raise failures.from_response(response.status, response.read(1 << 20), path, self.namespace)
                yield response
            finally:
                response.close()  # which drops the connection only if some of the answer is still unread
                response.release_conn()
        except urllib3.exceptions.HTTPError as error:
            raise failures.from_transport(error, self.settings.host, self.advice) from None

    def _send(self, method: str, path: str, body: Item | None, query: Mapping[str, object], timeout: float) -> Any:
        patch = "application/apply-patch+yaml" if "fieldManager" in query else "application/merge-patch+json"
        headers = {
            "Accept": _TABLE if "includeObject" in query else "application/json, */*",
            "Accept-Encoding": "gzip",
            "Content-Type": patch if method == "PATCH" else "application/json",
            "User-Agent": "tpu_nb",
            **self.credentials(),
        }
        return self._pool.request(
            method,
            f"{self.settings.host.rstrip('/')}{path}?{urlencode(query)}",
            body=None if body is None else json.dumps(body).encode(),
            headers=headers,
            timeout=urllib3.Timeout(connect=10, read=timeout),
            retries=_RETRIES,
            redirect=False,
            preload_content=False,
        )


def _parse(body: bytes) -> Item:
    """For a list of thousands of pods, the collector would take longer than the parser, and find nothing."""
    collecting = gc.isenabled()
    try:
        if collecting:
            gc.disable()
        answer: Item = json.loads(body)
    finally:
        if collecting:
            gc.enable()
    return answer


def group_path(api_version: str) -> str:
    return f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
