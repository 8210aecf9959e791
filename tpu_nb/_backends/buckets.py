"""Objects in Cloud Storage, by their gs:// addresses."""

from __future__ import annotations

import contextlib
import errno
import os
from urllib.parse import quote

from tpu_nb._backends.base import StoredFiles
from tpu_nb._backends.google import Google, GoogleError
from tpu_nb._worker.folders import Entry
from tpu_nb.errors import SliceUnavailable


def download(google: Google, address: str) -> bytes | None:
    bucket, _, name = address.removeprefix("gs://").partition("/")
    try:
        path = f"storage/v1/b/{bucket}/o/{quote(name, safe='')}"
        return google.send("GET", "storage", path, params={"alt": "media"}).content
    except GoogleError as error:
        if error.status != 404:
            raise
    return None


def files_at(google: Google, address: str) -> StoredFiles:
    """The object of that name, or those in that folder."""
    bucket, _, top = address.removeprefix("gs://").partition("/")
    is_there = False
    for page in google.pages("storage", f"b/{bucket}/o", prefix=top):
        for item in page.get("items", ()):
            name = item["name"]
            if (name == top or name.startswith(f"{top}/")) and not name.endswith("/"):
                is_there = True
                path = f"storage/v1/b/{bucket}/o/{quote(name, safe='')}"
                with google.send("GET", "storage", path, params={"alt": "media"}, stream=True) as answer:
                    yield Entry(name[len(top) + 1 :], int(item["size"])), answer.iter_content(1 << 20)
    if not is_there:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))


def check_exists(google: Google, bucket: str) -> None:
    """Before nodes are billed for pods that cannot mount it. Google tells that much to anybody."""
    with contextlib.suppress(GoogleError):
        if google.find("storage", f"b/{bucket}") is None:
            raise SliceUnavailable(f"There is no bucket gs://{bucket}. Check its name, or make it first.")


def may_read(google: Google, folder: str) -> bool:
    try:
        download(google, f"{folder}/.tpu-nb/nothing")
    except GoogleError as error:
        if error.status != 403:
            raise
        return False
    return True


def upload(google: Google, address: str, data: bytes) -> None:
    bucket, _, name = address.removeprefix("gs://").partition("/")
    google.send(
        "POST", "storage", f"upload/storage/v1/b/{bucket}/o", params={"uploadType": "media", "name": name}, data=data
    )
