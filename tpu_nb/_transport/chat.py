"""One prompt to a server with OpenAI's API."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import requests

from tpu_nb.errors import TpuError

_MOST_TOKENS = 256


def ask(url: str, model: str, prompt: str, key: str | None) -> Iterator[str]:
    """The reply, in pieces. A model with no chat template continues the text."""
    common = {"model": model, "stream": True, "max_tokens": _MOST_TOKENS}
    with requests.Session() as session:
        session.trust_env = False  # a proxy cannot reach our loopback
        session.headers.update({"Authorization": f"Bearer {key}"} if key else {})
        chat = common | {"messages": [{"role": "user", "content": prompt}]}
        answer = session.post(f"{url}/v1/chat/completions", json=chat, stream=True, timeout=120)
        if not answer.ok and "template" in answer.text:
            answer = session.post(f"{url}/v1/completions", json=common | {"prompt": prompt}, stream=True, timeout=120)
        with answer:
            if not answer.ok:
                raise TpuError(f"It answered {answer.status_code}: {answer.text[:500]}")
            for line in answer.iter_lines(chunk_size=None):
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    yield _text_of(json.loads(data))


def _text_of(chunk: dict[str, Any]) -> str:
    if error := chunk.get("error"):
        raise TpuError(f"It failed: {error.get('message') if isinstance(error, dict) else error}")
    choice = (chunk.get("choices") or [{}])[0]
    return str(choice.get("text") or choice.get("delta", {}).get("content") or "")
