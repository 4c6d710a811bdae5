"""What a kubeconfig's user presents to the API server. A user who cannot log in is never sent on anonymously."""

import base64
import json
import math
import os
import ssl
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote

from pydantic import AwareDatetime, BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from hami_plugin.errors import ConfigError
from hami_plugin.kube.kubeconfig import AuthProvider, Cluster, ExecPlugin, User
from hami_plugin.model.pods import Json
from hami_plugin.text import excerpt

_EXEC_EXTENSION = "client.authentication.k8s.io/exec"
_OIDC_MARGIN_SECONDS = 10  # kubectl renews a token that has less time left


@dataclass(frozen=True, kw_only=True, repr=False)
class Credentials:
    authorization: str = ""
    token_file: str = ""
    certificate: bytes = b""
    key: bytes = b""
    impersonation: list[tuple[str, str]] = field(default_factory=list)
    expires: float = math.inf  # as a Unix time

    def headers(self) -> list[tuple[str, str]]:
        """Returns the headers of one request. A token file is read each time, because it is rotated in place."""
        authorization = self.authorization
        if self.token_file:
            authorization = f"Bearer {Path(self.token_file).read_text().strip()}"
        headers = [*([("Authorization", authorization)] if authorization else []), *self.impersonation]
        for name, value in headers:
            if not value.isprintable():  # the HTTP library's own error would quote the token
                raise ConfigError(f"the value for {name} has a line break or a control character; remove it")
        return [(name, value.encode().decode("latin-1")) for name, value in headers]  # UTF-8 on the wire

    def add_certificate_to(self, context: ssl.SSLContext) -> None:
        """Loads the client certificate, if any. `ssl` reads only files, so the key is in one for that moment."""
        if self.certificate:
            with tempfile.NamedTemporaryFile() as file:
                file.write(self.certificate + b"\n" + self.key)
                file.flush()
                try:
                    context.load_cert_chain(file.name, password="")
                except ssl.SSLError:
                    raise ConfigError(
                        "the client-certificate and client-key are not a valid pair; renew them"
                    ) from None


def log_in(user: User, cluster: Cluster) -> Credentials:
    """Returns the user's credentials. As in kubectl, an exec plugin runs only if the file itself holds none."""
    credentials = Credentials(
        certificate=user.client_certificate_data or _read_if_named(user.client_certificate),
        key=user.client_key_data or _read_if_named(user.client_key),
        impersonation=_impersonation(user),
    )
    if user.token_file or user.token:
        return replace(credentials, token_file=user.token_file, authorization=f"Bearer {user.token.strip()}")
    if user.username:
        return replace(credentials, authorization=basic_authorization(user.username, user.password))
    if user.auth_provider:
        token, expires = _oidc_token(user.auth_provider)
        return replace(credentials, authorization=f"Bearer {token}", expires=expires)
    if user.exec and not credentials.certificate:
        return replace(_run_plugin(user.exec, cluster), impersonation=credentials.impersonation)
    return credentials


def basic_authorization(name: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{name}:{password}".encode()).decode()


def _read_if_named(path: str) -> bytes:
    return Path(path).read_bytes() if path else b""


def _impersonation(user: User) -> list[tuple[str, str]]:
    details = [("Impersonate-Uid", user.as_uid)] if user.as_uid else []
    details += [("Impersonate-Group", group) for group in user.as_groups]
    for key, values in user.as_user_extra.items():
        details += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    if details and not user.as_user:
        raise ConfigError("as-uid, as-groups and as-user-extra need a user to impersonate; add `as`")
    return [("Impersonate-User", user.as_user), *details] if user.as_user else []


def _oidc_token(provider: AuthProvider) -> tuple[str, float]:
    """Returns the saved id-token and its expiry.

    It is never renewed here: a refresh token may work only once, and kubectl would be logged out.
    """
    if provider.name != "oidc":
        raise ConfigError(f"kubectl has no auth-provider {excerpt(provider.name)} any more; use an exec plugin")
    token = str(provider.config.get("id-token"))
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        expires = float(claims["exp"]) - _OIDC_MARGIN_SECONDS
    except (ValueError, LookupError, TypeError):
        expires = 0
    if expires <= time.time():
        raise ConfigError(
            "the oidc id-token is missing or has expired; run `kubectl auth whoami`, which renews it, and try again"
        )
    return token, expires


class _ExecStatus(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, defer_build=True)

    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: AwareDatetime | None = None


class _ExecCredential(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, defer_build=True)

    api_version: str
    status: _ExecStatus


def _run_plugin(plugin: ExecPlugin, cluster: Cluster) -> Credentials:
    """Runs an exec plugin. It shares our stderr, where it may show a login link or its own error."""
    name = f"the exec plugin {excerpt(plugin.command)}"
    hint = " ".join(plugin.install_hint.split())
    interactive = plugin.interactive_mode != "Never" and bool(sys.stdin) and sys.stdin.isatty()
    if plugin.interactive_mode == "Always" and not interactive:
        raise ConfigError(f"{name} needs a terminal on standard input; run the command in one")
    spec = {"interactive": interactive, **({"cluster": _cluster_info(cluster)} if plugin.provide_cluster_info else {})}
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    variables = {variable.name: variable.value for variable in plugin.env}
    try:
        done = subprocess.run(
            [plugin.command, *plugin.args],
            env={**os.environ, **variables, "KUBERNETES_EXEC_INFO": json.dumps(request, default=str)},
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
    except OSError as error:
        raise ConfigError(f"{name} cannot be run ({error.strerror}); {hint or 'install it'}") from None
    if done.returncode:
        raise ConfigError(f"{name} failed with exit status {done.returncode}; {hint or 'log in again'}")
    try:
        answer = _ExecCredential.model_validate_json(done.stdout)
    except ValidationError:
        raise ConfigError(f"{name} printed no valid ExecCredential; check its args") from None
    if answer.api_version != plugin.api_version:
        raise ConfigError(f"{name} answers in {excerpt(answer.api_version)}; set its apiVersion to that")
    status = answer.status
    if not (status.token or (status.client_certificate_data and status.client_key_data)):
        raise ConfigError(f"{name} gave neither a token nor a certificate with its key; log in again")
    return Credentials(
        authorization=f"Bearer {status.token}" if status.token else "",
        certificate=(status.client_certificate_data or "").encode(),
        key=(status.client_key_data or "").encode(),
        expires=status.expiration_timestamp.timestamp() if status.expiration_timestamp else math.inf,
    )


def _cluster_info(cluster: Cluster) -> Json:
    authority = cluster.certificate_authority_data or _read_if_named(cluster.certificate_authority)
    info = {
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": base64.b64encode(authority).decode(),
        "proxy-url": cluster.proxy_url,
        "config": next((entry.extension for entry in cluster.extensions if entry.name == _EXEC_EXTENSION), None),
    }
    return {key: value for key, value in info.items() if value}
