"""What the user may do with TPU VMs, and whether the VMs may delete themselves."""

from __future__ import annotations

from collections.abc import Iterator

from tpu_nb._backends.google import GoogleError, url_of
from tpu_nb._backends.tpu_vms.api import TpuApi
from tpu_nb._backends.tpu_vms.vms import Vms
from tpu_nb._model.records import Check
from tpu_nb.errors import TpuError

_TO_ATTACH = ["tpu.nodes.get", "tpu.nodes.list", "tpu.nodes.update"]
_TO_PROVISION = ["tpu.nodes.create", "tpu.nodes.delete", "tpu.operations.get"]
_TO_END_ITSELF = ["tpu.nodes.delete", "tpu.nodes.get"]
_MAY_DELETE = ("roles/owner", "roles/editor", "roles/tpu.admin")
_OR_KEEP = "Or pass scale_to_zero=False, and end it yourself with deprovision()."


def checks(api: TpuApi) -> Iterator[Check]:
    yield _own(api, "Right to use TPU VMs", _TO_ATTACH, "")
    yield _own(api, "Right to make TPU VMs", _TO_PROVISION, "provision")
    yield _of_the_vms(api)


def require(api: TpuApi, ends_itself: bool) -> None:
    """Before anything is billed. What cannot be seen from here passes."""
    if (own := _own(api, "", _TO_PROVISION, "")).ok is False:
        raise TpuError(f"Nothing was created, because this account {own.detail}. Ask the project's admin: {own.cure}")
    if ends_itself and (vms := _of_the_vms(api)).ok is False:
        raise TpuError(
            f"Nothing was created, because the slice could not delete itself: {vms.detail}.\n{vms.cure}\n{_OR_KEEP}"
        )


def warning(api: TpuApi, vms: Vms) -> str:
    """The VM itself is asked, which also sees inherited roles and its scopes. It is empty if all is well."""
    url = url_of("cloudresourcemanager", f"projects/{api.project}:testIamPermissions")
    try:
        if set(_TO_END_ITSELF) <= set(vms.first.agent.permissions(url, _TO_END_ITSELF)):
            return ""
    except TpuError as error:
        return f"\nIt could not be checked that the slice may delete itself, so look that it does. {error}"
    account = vms.group.template.get("serviceAccount", {}).get("email", "ACCOUNT")
    grant = api.google.grant_command("tpu.", f"serviceAccount:{account}")
    return f"\nWARNING: the slice may not delete itself, so it is billed until deprovision(). To allow it: {grant}"


def _own(api: TpuApi, name: str, permissions: list[str], needed_for: str) -> Check:
    try:
        lacking = api.google.lacking(permissions)
    except GoogleError as error:
        return Check(name, None, f"cannot be seen: {error.said}", "", needed_for)
    cure = api.google.grant_command("tpu.") if lacking else ""
    return Check(name, not lacking, f"lacks {', '.join(lacking)}" if lacking else "granted", cure, needed_for)


def _of_the_vms(api: TpuApi) -> Check:
    google, name, needed_for = api.google, "VMs' right to delete themselves", "scale_to_zero"
    try:
        member = f"serviceAccount:{google.project_number()}-compute@developer.gserviceaccount.com"
        asked = {"options": {"requestedPolicyVersion": 3}}
        policy = google.call("POST", "cloudresourcemanager", f"projects/{api.project}:getIamPolicy", asked)
    except GoogleError:
        return Check(name, None, "cannot be seen from here, so provision asks the VM", "", needed_for)
    roles = [it["role"] for it in policy.get("bindings", ()) if member in it.get("members", ())]
    if enough := [role for role in roles if role in _MAY_DELETE]:
        return Check(name, True, enough[0], "", needed_for)
    if any(not role.startswith("roles/") for role in roles):
        return Check(name, None, "they have a custom role, so provision asks the VM", "", needed_for)
    detail = f"{member.partition(':')[2]} has no role on the project with tpu.nodes.delete"
    return Check(name, False, detail, google.grant_command("tpu.", member), needed_for)
