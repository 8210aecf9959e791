"""Adding a member to an IAM policy, and taking one out. Whatever else the policy holds stays as it is."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tpu_nb._backends.google import Google, GoogleError, Json

_TRIES = 5


def grant(roles: Iterable[str], member: str) -> Callable[[list[Json]], list[Json]]:
    def change(bindings: list[Json]) -> list[Json]:
        bindings = list(bindings)
        for role in roles:
            plain = next((it for it in bindings if it["role"] == role and "condition" not in it), {"role": role})
            if member not in plain.get("members", ()):
                bindings = [it for it in bindings if it is not plain]
                bindings.append({**plain, "members": [*plain.get("members", ()), member]})
        return bindings

    return change


def revoke(member: str) -> Callable[[list[Json]], list[Json]]:
    def change(bindings: list[Json]) -> list[Json]:
        left = ({**it, "members": [other for other in it["members"] if other != member]} for it in bindings)
        return [it for it in left if it["members"]]

    return change


def change_project(google: Google, change: Callable[[list[Json]], list[Json]]) -> None:
    path, options = f"projects/{google.project}", {"options": {"requestedPolicyVersion": 3}}
    _change(
        lambda: google.call("POST", "cloudresourcemanager", f"{path}:getIamPolicy", options),
        lambda policy: google.call("POST", "cloudresourcemanager", f"{path}:setIamPolicy", {"policy": policy}),
        change,
    )


def change_bucket(google: Google, bucket: str, change: Callable[[list[Json]], list[Json]]) -> None:
    _change(
        lambda: google.call("GET", "storage", f"b/{bucket}/iam", optionsRequestedPolicyVersion=3),
        lambda policy: google.call("PUT", "storage", f"b/{bucket}/iam", policy),
        change,
    )


def _change(
    read: Callable[[], Json], write: Callable[[Json], object], change: Callable[[list[Json]], list[Json]]
) -> None:
    """The policy's etag goes back with it, so somebody else's change meanwhile is never lost."""
    for tries_left in reversed(range(_TRIES)):
        policy = read()
        if (bindings := change(policy.get("bindings", []))) == policy.get("bindings", []):
            return
        try:
            write({**policy, "bindings": bindings})
            return
        except GoogleError as error:
            if error.status not in (409, 412) or not tries_left:
                raise
