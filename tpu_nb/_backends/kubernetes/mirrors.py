"""Long lists that are asked for again and again. A watch keeps each current, so a refresh sends only changes."""

from __future__ import annotations

import contextlib
import json
import threading
import time

from tpu_nb._backends.kubernetes.api import Api, Item
from tpu_nb._backends.kubernetes.failures import Forbidden
from tpu_nb.errors import TpuError

LONG = 64  # items
_WATCH_SECONDS = 20  # and a list that nobody has asked for in that time is let go
_COMPRESSION = 16  # a list is compressed and a watch is not, so a flood of changes costs more than listing again


class Mirrors:
    """With `includeObject`, the items are a table's rows: each has its `metadata`, and its `cells` by column."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._live: dict[object, _Mirror] = {}
        self._forbidden: set[str] = set()  # the rights of earlier releases allow few watches

    def items(self, path: str, **query: object) -> list[Item]:
        key = (path, *sorted(query.items()))
        if mirror := self._live.get(key):
            return mirror.read()
        mirror = _Mirror(self._api.get(path, **query))
        items = mirror.read()
        if len(items) > LONG and path not in self._forbidden and self._live.setdefault(key, mirror) is mirror:
            threading.Thread(target=self._follow, args=(key, path, query), name="tpu_nb watch", daemon=True).start()
        return items

    def _follow(self, key: object, path: str, query: dict[str, object]) -> None:
        mirror = self._live[key]
        try:
            while time.monotonic() - mirror.read_at < _WATCH_SECONDS:
                watch = query | {"watch": "true", "timeoutSeconds": _WATCH_SECONDS, "resourceVersion": mirror.version}
                began = time.monotonic()
                with self._api.stream("GET", path, None, watch, _WATCH_SECONDS + 5) as response:
                    if not all(mirror.apply(json.loads(line)) for line in response):
                        return
                if time.monotonic() - began < 1:  # something on the way does not pass watches
                    return
        except Forbidden:
            self._forbidden.add(path)
        except (TpuError, ValueError):  # the next listing meets the same trouble, and tells of it
            pass
        finally:
            with contextlib.suppress(KeyError):
                del self._live[key]


class _Mirror:
    def __init__(self, listing: Item) -> None:
        self.version = listing["metadata"].get("resourceVersion", "")
        self.read_at = 0.0
        self._columns = [column["name"] for column in listing.get("columnDefinitions", ())]
        items = map(self._of_row, listing["rows"] or ()) if self._columns else listing["items"] or ()
        self._items = {_name(item): _light(item) for item in items}
        self._unread = 0

    def read(self) -> list[Item]:
        self.read_at, self._unread = time.monotonic(), 0
        return list(self._items.copy().values())

    def apply(self, event: Item) -> bool:
        """Says whether it is worth going on."""
        if event["type"] == "ERROR":
            return False
        item = self._of_row(event["object"]["rows"][0]) if self._columns else event["object"]
        if event["type"] == "DELETED":
            self._items.pop(_name(item), None)
        else:
            self._items[_name(item)] = _light(item)
        self.version, self._unread = item["metadata"]["resourceVersion"], self._unread + 1
        return self._unread <= max(LONG, len(self._items) // _COMPRESSION)

    def _of_row(self, row: Item) -> Item:
        return {"metadata": row["object"]["metadata"], "cells": dict(zip(self._columns, row["cells"], strict=True))}


def _light(item: Item) -> Item:
    """Most of an object is what nobody here reads, and the garbage collector would go through again and again."""
    for entry in item["metadata"].get("managedFields", ()):
        entry.pop("fieldsV1", None)
    item.get("status", {}).pop("images", None)
    return item


def _name(item: Item) -> tuple[str, str]:
    return item["metadata"].get("namespace", ""), item["metadata"]["name"]
