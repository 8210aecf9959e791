"""`storage` and `mounts`, as users write them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from tpu_nb.errors import TpuError

_ROOTS = {"gs": r"[a-z0-9][-a-z0-9_.]{1,220}[a-z0-9]", "pvc": r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?"}
_FORMS = '"gs://BUCKET/PATH", "pvc://CLAIM/PATH" or, off Kubernetes, a folder'
_MOST_MOUNTS = 50


@dataclass(frozen=True)
class Volume:
    """A folder `path` in a bucket ("gs"), in a claim ("pvc"), or on the notebook's machine ("folder", with no root)."""

    kind: str
    root: str
    path: str
    typed: str = field(default="", compare=False)  # a folder, before this machine resolved it

    def __str__(self) -> str:
        return self.path if self.kind == "folder" else f"{self.kind}://{self.root}/{self.path}".rstrip("/")


def parse_volume(option: str, given: object) -> Volume:
    text = os.fspath(given).strip() if isinstance(given, str | os.PathLike) else ""
    if not text or len(text) > 1000 or re.search(r"[\x00-\x1f]", text):
        raise TpuError(f"{option} must be {_FORMS}, not {str(given)[:200]!r}.")
    # A Path has turned the two slashes into one.
    if not (url := re.fullmatch(r"([A-Za-z][A-Za-z0-9]+):/*([^/]*)(.*)", text)):
        return Volume("folder", "", str(Path(text).expanduser().resolve()), text)
    kind, root, parts = url[1].lower(), url[2].lower(), [part for part in url[3].split("/") if part not in ("", ".")]
    if kind not in _ROOTS or not re.fullmatch(_ROOTS[kind], root):
        rule = " A bucket's name has 3 or more letters, digits, dots, hyphens and underscores." if kind == "gs" else ""
        raise TpuError(f"{option}={text!r} names no bucket or claim.{rule} Give {_FORMS}.")
    # The driver splits its options at commas, so one in the path would start another option.
    if ".." in parts or (kind == "gs" and "," in url[3]):
        raise TpuError(f"The path of {option}={text!r} cannot be mounted. Use one without `..` or a comma.")
    return Volume(kind, root, "/".join(parts))


def parse_mounts(given: object) -> dict[str, Volume]:
    """By where they appear: a name in the working folder, or an absolute path."""
    if not isinstance(given, Mapping) or len(given) > _MOST_MOUNTS:
        raise TpuError(f'mounts must be a dict of up to {_MOST_MOUNTS} entries, such as {{"data": "gs://bucket/set"}}.')
    mounts = {}
    for key, source in given.items():
        place = PurePosixPath(re.sub("^/+", "/", str(key).strip()))
        usable = place.name and ".." not in place.parts and (place.is_absolute() or len(place.parts) == 1)
        if (
            not usable
            or any(map(place.is_relative_to, ("/tpu-nb", "/dev", "/proc")))
            or re.search(r"[\x00-\x1f:]", str(place))
        ):
            raise TpuError(f'Nothing can be mounted at {key!r}. Give a name, such as "data", or an absolute path.')
        if str(place) in mounts:
            raise TpuError(f"mounts names {str(place)!r} twice. Give each volume a place of its own.")
        mounts[str(place)] = parse_volume(f"mounts[{key!r}]", source)
    return mounts
