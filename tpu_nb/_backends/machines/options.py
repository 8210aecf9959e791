"""The options that only Kubernetes has."""

from __future__ import annotations

from collections.abc import Mapping

from tpu_nb._model.volumes import parse_mounts, parse_volume
from tpu_nb.errors import TpuError

_INSTEAD = {
    "image": "Jobs use the machines' own Python, and pip= adds packages.",
    "service_account": "Jobs act as the machines' own account.",
    "queue": "Detached jobs take turns by themselves.",
    "priority": "Detached jobs take turns in the order in which they came.",
    "network": "Jobs use the machines' own network.",
    "namespace": "Jobs are kept in the home folder of the user who logs in.",
    **dict.fromkeys(("dynamic_slicing", "patch", "move_back", "boot_disk", "kubeconfig"), ""),
}


def refuse_options(target: str, options: Mapping[str, object]) -> None:
    if given := [name for name in _INSTEAD if options.get(name) not in (None, False, "")]:
        names, advice = " and ".join(f"{name}=" for name in given), filter(None, map(_INSTEAD.get, given))
        leave = "Leave it out." if len(given) == 1 else "Leave them out."
        raise TpuError(" ".join([f"Only Kubernetes has {names}, and {target} has no Kubernetes.", *advice, leave]))
    mounts, storage = parse_mounts(options.get("mounts") or {}), options.get("storage")
    for volume in (*mounts.values(), *([parse_volume("storage", storage)] if storage else [])):
        if volume.kind == "pvc":
            raise TpuError(
                f"Only Kubernetes has claims such as {volume}. On {target}, give a folder that the machines share, "
                'or "gs://BUCKET/PATH".'
            )
    for place, volume in mounts.items():
        if place[0] == "/" and place != volume.typed.rstrip("/"):
            raise TpuError(
                f"On {target}, nothing can be mounted at {place}, which would take root. Give a name, such as "
                f"{place.rpartition('/')[2]!r}, and it appears in the working folder."
            )
