"""The live form of a service, with a box to try a prompt in."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from html import escape
from typing import Any

from tpu_nb._model.services import ServiceSnapshot
from tpu_nb._views.live.feed import Source, describe
from tpu_nb._views.live.view import View
from tpu_nb._views.service import service_table
from tpu_nb._views.table import Marked, cell_html, frame

_DRAW_EVERY = 0.1


class ServiceView(View[ServiceSnapshot]):
    def __init__(self, source: Source[ServiceSnapshot], ask: Callable[[str], Iterator[str]] | None) -> None:
        super().__init__(source)
        self._ask = ask
        self._reply: Any = None

    def _html(self, snapshot: ServiceSnapshot) -> str:
        return service_table(snapshot).html()

    def _text(self, snapshot: ServiceSnapshot, figures: bool) -> str:
        return service_table(snapshot, figures).text()

    def _is_final(self, snapshot: ServiceSnapshot) -> bool:
        return snapshot.info is None

    def _painter(self, stage: Any) -> Callable[[], str]:
        import ipywidgets

        self._reply = ipywidgets.HTML()
        stage.children = [self._reply]
        return self._picture

    def _controls(self, redraw: Callable[[], None]) -> list[Any]:
        from tpu_nb._views.live import controls

        if not self._ask:
            return []
        prompt, reply = controls.text_field("Try a prompt", "", lambda text: None), self._reply
        prompt.layout.width = "420px"
        return [prompt, controls.button("Send", lambda: self._send(prompt.value, reply))]

    def _send(self, prompt: str, reply: Any) -> None:
        def show(trouble: str = "") -> None:
            words = f'<div class="tpu-nb-reply" style="white-space:pre-wrap;margin:4px 0 8px">{escape(text)}</div>'
            reply.value = frame(words + (cell_html(Marked("bad", trouble)) if trouble else ""))

        if not (self._ask and prompt.strip()):
            return
        text, drawn = "…", 0.0
        show()
        text = ""
        try:
            for piece in self._ask(prompt):
                text += piece
                if time.monotonic() - drawn > _DRAW_EVERY:
                    drawn = time.monotonic()
                    show()
        except Exception as error:  # a callback's traceback would go to a log that nobody sees
            return show(describe(error))
        show()
