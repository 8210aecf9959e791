"""The API server, as a pod's own account reaches it."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def secret_path(name: str) -> str:
    return f"/api/v1/namespaces/{(_ACCOUNT / 'namespace').read_text()}/secrets/{name}"


def call(method: str, path: str, body: object = None) -> Any:
    """Every failure is an `OSError`."""
    import http.client
    import ssl

    token = (_ACCOUNT / "token").read_text()
    server = http.client.HTTPSConnection(
        os.environ["KUBERNETES_SERVICE_HOST"],
        int(os.environ["KUBERNETES_SERVICE_PORT"]),
        timeout=5,
        context=ssl.create_default_context(cafile=_ACCOUNT / "ca.crt"),
    )
    try:
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/merge-patch+json"}
        server.request(method, path, json.dumps(body) if body else None, headers)
        answer = server.getresponse()
        if answer.status != 200:
            raise OSError(f"Kubernetes answered {answer.status}")
        return json.load(answer)
    except (http.client.HTTPException, ValueError) as error:
        raise OSError(repr(error)) from None
    finally:
        server.close()
