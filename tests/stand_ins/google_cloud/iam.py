"""Who may do what: the OAuth endpoint, Resource Manager's permission test, and the refusals."""

import json
import secrets
import time
from urllib.parse import parse_qsl

from google.auth import jwt
from google.iam.v1 import iam_policy_pb2

from . import keys
from .project import ACCOUNT, PROJECT
from .rest import ApiError, Reply, Route, as_reply, parse

TOKEN_PATH = "/token"
GRANT = "urn:ietf:params:oauth:grant-type:jwt-bearer"
SCOPE = "https://www.googleapis.com/auth/cloud-platform"
TITLES = {
    "container": "Kubernetes Engine API",
    "compute": "Compute Engine API",
    "logging": "Cloud Logging API",
    "monitoring": "Cloud Monitoring API",
    "storage": "Cloud Storage API",
    "cloudresourcemanager": "Cloud Resource Manager API",
    "iam": "Identity and Access Management (IAM) API",
    "cloudbilling": "Cloud Billing API",
    "cloudquotas": "Cloud Quotas API",
    "serviceusage": "Service Usage API",
    "tpu": "Cloud TPU API",
    "oslogin": "Cloud OS Login API",
}


class Tokens:
    def __init__(self, google):
        self._google = google
        self.deadlines = {}

    def issue(self):
        token = f"stand-in.{secrets.token_hex(12)}"
        self.deadlines[token] = time.monotonic() + self._google.token_lifetime
        return token

    def expire(self):
        self.deadlines = dict.fromkeys(self.deadlines, 0)

    def accepts(self, authorization):
        scheme, _, token = (authorization or "").partition(" ")
        return scheme.lower() == "bearer" and time.monotonic() < self.deadlines.get(token, 0)

    def exchange(self, request):
        form = dict(parse_qsl(request.body.decode()))
        if form.get("grant_type") != GRANT:
            return _oauth_error("unsupported_grant_type", "Invalid grant_type.")
        try:
            claims = jwt.decode(form.get("assertion", ""), verify=False)
        except ValueError:
            return _oauth_error("invalid_grant", "Invalid JWT.")
        if SCOPE not in claims.get("scope", "").split():
            return _oauth_error("invalid_scope", "Invalid OAuth scope or ID token audience provided.")
        lifetime = self._google.token_lifetime
        return as_reply({"access_token": self.issue(), "expires_in": lifetime, "token_type": "Bearer"})


def write_account(path, url):
    """The key names no universe_domain: with one, google-auth may ask Google for the account's access boundary."""
    account = {
        "type": "service_account",
        "project_id": PROJECT,
        "client_email": ACCOUNT,
        "private_key_id": "1",
        "private_key": keys.account_key(),
        "token_uri": url + TOKEN_PATH,
    }
    path.write_text(json.dumps(account))
    return path


def routes(google):
    def test_permissions(request):
        asked = parse(iam_policy_pb2.TestIamPermissionsRequest, request.body).permissions
        for permission in asked:
            if permission.count(".") != 2 or "*" in permission:
                raise ApiError(400, f"Permission {permission} is not valid for this resource.")
        denied = google.tpus.denied_to(request)
        return iam_policy_pb2.TestIamPermissionsResponse(permissions=[p for p in asked if p not in denied])

    return [Route("POST", "/cloudresourcemanager/v1/projects/[^/]+:testIamPermissions", None, test_permissions)]


def unauthenticated():
    message = (
        "Request had invalid authentication credentials. "
        "Expected OAuth 2 access token, login cookie or other valid authentication credential."
    )
    return ApiError(401, message)


def permission_denied(permission, project=None):
    resource = f"projects/{project or PROJECT}"
    messages = {
        "container": f'Required "{permission}" permission(s) for "{resource}".',
        "compute": f"Required '{permission}' permission for '{resource}'",
        "storage": f"{ACCOUNT} does not have {permission} access to the Google Cloud Storage object.",
        "logging": "Permission denied for all log views.",
    }
    message = messages.get(
        permission.partition(".")[0], f"Permission {permission} denied (or the resource may not exist)."
    )
    return ApiError(403, message, reason="forbidden")


def other_payer(service, project, is_denied):
    """For credentials whose quota project is another one, in which no API is on."""
    if not is_denied:
        return service_disabled(service, project)
    message = f"Caller does not have required permission to use project {project}."
    return ApiError(
        403, message, info={"reason": "USER_PROJECT_DENIED", "metadata": {"consumer": f"projects/{project}"}}
    )


def service_disabled(service, project=PROJECT):
    host = f"{service}.googleapis.com"
    url = f"https://console.developers.google.com/apis/api/{host}/overview?project={project}"
    message = (
        f"{TITLES[service]} has not been used in project {project} before or it is disabled. "
        f"Enable it by visiting {url} then retry."
    )
    metadata = {
        "service": host,
        "serviceTitle": TITLES[service],
        "consumer": f"projects/{project}",
        "activationUrl": url,
    }
    return ApiError(
        403, message, reason="accessNotConfigured", info={"reason": "SERVICE_DISABLED", "metadata": metadata}
    )


def _oauth_error(error, description):
    return Reply(json.dumps({"error": error, "error_description": description}).encode(), 400)
