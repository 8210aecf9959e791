"""Google's REST APIs as plain JSON, with every failure translated.

Google's generated clients are left out: they need gRPC, and would move Colab's protobuf.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any

import google.auth
import requests
import urllib3
from google.auth import exceptions
from google.auth.credentials import Credentials, with_scopes_if_required
from google.auth.transport.requests import AuthorizedSession, Request

from tpu_nb._protocol.wording import a_or_an
from tpu_nb._transport.stream import Unreachable
from tpu_nb.errors import TpuError

Json = dict[str, Any]

# The second lets Kubernetes know the user by e-mail address.
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform", "https://www.googleapis.com/auth/userinfo.email"]
BILLING_PAGE = "https://console.cloud.google.com/billing/linkedaccount?project="
_VERSIONS = {
    "container": "v1",
    "compute": "compute/v1",
    "cloudresourcemanager": "v1",
    "logging": "v2",
    "monitoring": "v3",
    "storage": "storage/v1",
    "tpu": "v2",
    **dict.fromkeys(("serviceusage", "cloudbilling", "cloudquotas", "iam", "oslogin"), "v1"),
}
# Whatever we create has a name of our choosing, so a repeated POST cannot make a second one.
_RETRIES = urllib3.Retry(
    total=4, backoff_factor=0.3, status_forcelist=(429, 500, 502, 503, 504), allowed_methods=None, raise_on_status=False
)
ROLES = {
    "container.clusters.get": "roles/container.clusterViewer",
    "container.clusters.connect": "roles/container.clusterViewer",
    "container.customResourceDefinitions": "roles/container.admin",
    "container.clusterRoles": "roles/container.admin",
    "container.": "roles/container.clusterAdmin",
    "compute.resourcePolicies": "roles/compute.instanceAdmin.v1",
    "compute.networks.create": "roles/compute.networkAdmin",
    "compute.networks.delete": "roles/compute.networkAdmin",
    "compute.": "roles/compute.viewer",
    "tpu.": "roles/tpu.admin",
    "oslogin.": "roles/compute.osLogin",
    "logging.": "roles/logging.viewer",
    "monitoring.": "roles/monitoring.viewer",
    "storage.buckets.": "roles/storage.admin",
    "storage.": "roles/storage.objectUser",
    "serviceusage.": "roles/serviceusage.serviceUsageAdmin",
    "iam.serviceAccounts.actAs": "roles/iam.serviceAccountUser",
    "iam.": "roles/iam.serviceAccountAdmin",
    "resourcemanager.": "roles/resourcemanager.projectIamAdmin",
    "cloudquotas.": "roles/cloudquotas.viewer",
}


class GoogleError(TpuError):
    """A request that Google refused.

    Attributes:
        said: Its own words.
        is_disabled: The API is off.
        is_elsewhere: What is wrong is in the credentials' quota project, and not in ours.
    """

    def __init__(
        self, message: str, status: int, said: str, is_disabled: bool = False, is_elsewhere: bool = False
    ) -> None:
        super().__init__(message)
        self.status, self.said = status, said
        self.is_disabled, self.is_elsewhere = is_disabled, is_elsewhere


class Google:
    """Safe to use from several threads. Keyword arguments are query parameters."""

    def __init__(self, project: str, credentials: object) -> None:
        if credentials is not None and not isinstance(credentials, Credentials):
            raise TpuError(
                f"credentials must be a google.auth Credentials object, not {a_or_an(type(credentials).__name__)}. "
                "For a key file, use google.auth.load_credentials_from_file(path)[0]."
            )
        self.project = project
        with _translated("Google"):
            self._credentials = with_scopes_if_required(credentials or google.auth.default(_SCOPES)[0], _SCOPES)
        self._renewing = threading.Lock()
        self._session = AuthorizedSession(self._credentials)
        for scheme in ("https://", "http://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=_RETRIES))

    def token(self, renew: bool = False) -> str:
        with self._renewing, _translated("Google's sign-in service"):
            if renew or not self._credentials.valid:
                self._credentials.refresh(Request())
            return str(self._credentials.token)

    def call(self, method: str, service: str, path: str, body: Json | None = None, **query: Any) -> Json:
        answer = self.send(method, service, f"{_VERSIONS[service]}/{path}", json=body, params=query)
        try:
            return dict(answer.json()) if answer.content else {}
        except ValueError:
            raise TpuError(f"{_root(service)} does not answer as Google does. Check any proxy or override.") from None

    def find(self, service: str, path: str) -> Json | None:
        try:
            return self.call("GET", service, path)
        except GoogleError as error:
            if error.status != 404:
                raise
        return None

    def pages(self, service: str, path: str, **query: Any) -> Iterator[Json]:
        while True:
            yield (page := self.call("GET", service, path, **query))
            if not page.get("nextPageToken"):
                return
            query["pageToken"] = page["nextPageToken"]

    def send(self, method: str, service: str, path: str, **options: Any) -> requests.Response:
        """`path` includes the API's version."""
        root = _root(service)
        with _translated(root):
            answer: requests.Response = self._session.request(method, f"{root}/{path}", timeout=60, **options)
        if not answer.ok:
            raise self._refusal(service, answer)
        return answer

    def lacking(self, permissions: list[str], service: str = "cloudresourcemanager", resource: str = "") -> list[str]:
        """By default, on the project."""
        path = f"{resource or f'projects/{self.project}'}:testIamPermissions"
        held = self.call("POST", service, path, {"permissions": permissions}).get("permissions", ())
        return [permission for permission in permissions if permission not in held]

    def project_number(self) -> str:
        return str(self.call("GET", "cloudresourcemanager", f"projects/{self.project}")["projectNumber"])

    @property
    def member(self) -> str:
        """The caller, as IAM names them. Colab gives a person the kind of credentials that a VM's account has."""
        account = str(getattr(self._credentials, "service_account_email", getattr(self._credentials, "account", "")))
        if account.endswith(".gserviceaccount.com"):
            return f"serviceAccount:{account}"
        return f"user:{account if '@' in account else 'YOUR_EMAIL'}"

    def email(self) -> str:
        if "@" in (member := self.member):
            return member.partition(":")[2]
        if email := self.send("POST", "oauth2", "tokeninfo", data={"access_token": self.token()}).json().get("email"):
            return str(email)
        raise TpuError(f"These credentials do not say whose they are. {_sign_in()}")

    def grant_command(self, permission: str, member: str = "") -> str:
        role = next((role for start, role in ROLES.items() if permission.startswith(start)), "ROLE")
        return f"gcloud projects add-iam-policy-binding {self.project} --member={member or self.member} --role={role}"

    def _refusal(self, service: str, answer: requests.Response) -> TpuError:
        status = answer.status_code
        try:
            said = str(answer.json()["error"]["message"])
        except (ValueError, KeyError, TypeError):
            said = answer.text.strip()[:300]
        if status == 429 or status >= 500:
            return Unreachable(
                f"Google's {service} API is busy or in trouble ({status}): {said}\nTry again in a minute."
            )
        is_disabled = "SERVICE_DISABLED" in answer.text or "accessNotConfigured" in answer.text
        # A person's requests count against a project of the credentials' own, and it is there that an API must be on.
        payer = self._credentials.quota_project_id
        is_elsewhere = (is_disabled and payer not in (None, self.project)) or "quota project" in said
        other_payer = (
            f'Make {self.project} your quota project: in Colab, auth.authenticate_user(project_id="{self.project}"), '
            f"and elsewhere `gcloud auth application-default set-quota-project {self.project}`. Then connect again."
        )
        if status == 401:
            cure = _sign_in()
        elif "USER_PROJECT_DENIED" in answer.text:
            cure = (
                f"Ask the admin of your quota project for the right: gcloud projects add-iam-policy-binding {payer} "
                f"--member={self.member} --role=roles/serviceusage.serviceUsageConsumer"
            )
        elif is_elsewhere:
            there = f" Or enable the API in the present one: {_enable_command(service, payer)}" if payer else ""
            cure = f"{other_payer}{there}"
        elif is_disabled:
            consumer = re.search(r'"consumer":\s*"projects/([^"]+)"', answer.text)
            cure = f"Enable the API: {_enable_command(service, consumer[1] if consumer else self.project)}"
        elif "ACCESS_TOKEN_SCOPE_INSUFFICIENT" in answer.text:
            cure = "Give this VM or these credentials the cloud-platform access scope."
        elif status == 403 and "quota" not in said.lower():
            stem = service.replace("cloudresource", "resource")
            named = re.search(rf"\b{stem}\.[a-z][A-Za-z]+\.[a-zA-Z]+\b(?<!googleapis\.com)", said)
            grant = self.grant_command(named[0] if named else f"{stem}.")
            cure = f"Check that {self.project} is the project's ID. If so, ask its admin for the right: {grant}"
        elif "billing" in said.lower():
            cure = f"Link a billing account at {BILLING_PAGE}{self.project}"
        elif status == 404 and re.search(r"/clusters/[^/]+\.?$", said):
            cure = "The cluster has been deleted. tpu_nb.create_cluster makes a new one."
        else:
            cure = "Correct that, and try again."
        message = f"Google's {service} API refused ({status}): {said}\n{cure}"
        return GoogleError(message, status, said, is_disabled, is_elsewhere)


def url_of(service: str, path: str) -> str:
    return f"{_root(service)}/{_VERSIONS[service]}/{path}"


def _enable_command(service: str, project: str) -> str:
    return f"gcloud services enable {service}.googleapis.com --project={project}"


def _root(service: str) -> str:
    """gcloud's overrides have the version in them for some APIs, and not for others."""
    given = os.environ.get(f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{service.upper()}", "").strip().rstrip("/")
    return given.removesuffix(f"/{_VERSIONS.get(service, '')}") or f"https://{service}.googleapis.com"


def _sign_in() -> str:
    if "google.colab" in sys.modules:
        return "Sign in, and connect again: from google.colab import auth; auth.authenticate_user()"
    return (
        "Sign in with `gcloud auth application-default login` or, in Colab, google.colab.auth.authenticate_user(), "
        "and connect again. connect(..., credentials=...) takes any others."
    )


@contextlib.contextmanager
def _translated(server: str) -> Iterator[None]:
    try:
        yield
    except (exceptions.DefaultCredentialsError, exceptions.RefreshError) as error:
        cause = str(error.args[0] if error.args else "").partition(" To set up")[0][:300]
        if error.retryable:
            raise Unreachable(f"Google's sign-in service is in trouble: {cause}\nTry again in a minute.") from None
        raise TpuError(f"There are no Google credentials that work. {cause}\n{_sign_in()}") from None
    except (requests.RequestException, exceptions.TransportError) as error:
        raise Unreachable(f"Cannot reach {server}.\nCheck your network and any proxy. ({error})") from None
