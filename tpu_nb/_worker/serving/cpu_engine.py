"""`transformers serve`, which stands for vLLM on the local cluster."""

from __future__ import annotations

import runpy
import sys
from typing import Any


def main(model: str, name: str, port: str) -> None:
    if name != model:
        _rename(model, name)
    sys.argv = ["transformers", "serve", model, "--host=127.0.0.1", f"--port={port}", "--device=cpu", "--dtype=float32"]
    runpy.run_module("transformers.cli.transformers", run_name="__main__")


def _rename(model: str, name: str) -> None:
    """It has no --served-model-name, and refuses a request for any other than the folder that it has loaded."""
    from starlette.requests import Request

    read = Request.json

    async def json(request: Any) -> Any:
        body = await read(request)
        return body | {"model": model} if isinstance(body, dict) and body.get("model") == name else body

    Request.json = json  # type: ignore[method-assign,assignment]


if __name__ == "__main__":
    main(*sys.argv[1:])
