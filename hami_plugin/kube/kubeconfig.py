"""Kubeconfig files, merged and resolved as kubectl does it.

The Python client's loader is not used. It takes the last file's context, ignores impersonation, goes on anonymously
when an exec plugin fails, and spends an OIDC refresh token that kubectl still needs.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import yaml
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from hami_plugin.errors import ConfigError
from hami_plugin.text import excerpt


class _Block(BaseModel):
    """A block of a kubeconfig. Unknown keys are ignored, and a null counts as absent."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"), coerce_numbers_to_str=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, block: Any) -> Any:
        return {key: value for key, value in block.items() if value is not None} if isinstance(block, dict) else block


class _Extension(_Block):
    name: str
    extension: Any = None


class Cluster(_Block):
    server: str = ""
    certificate_authority: str = ""
    certificate_authority_data: Base64Bytes = b""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    extensions: list[_Extension] = []


class _Variable(_Block):
    name: str
    value: str = ""


class ExecPlugin(_Block):
    model_config = ConfigDict(alias_generator=to_camel)

    api_version: str
    command: str
    args: list[str] = []
    env: list[_Variable] = []
    install_hint: str = ""
    interactive_mode: Literal["Never", "IfAvailable", "Always"] = "IfAvailable"
    provide_cluster_info: bool = False


class AuthProvider(_Block):
    name: str
    config: dict[str, Any] = {}


class User(_Block):
    token: str = ""
    token_file: str = Field("", alias="tokenFile")
    username: str = ""
    password: str = ""
    client_certificate: str = ""
    client_certificate_data: Base64Bytes = b""
    client_key: str = ""
    client_key_data: Base64Bytes = b""
    exec: ExecPlugin | None = None
    auth_provider: AuthProvider | None = None
    as_user: str = Field("", alias="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}


class _Context(_Block):
    cluster: str = ""
    user: str = ""
    namespace: str = ""


class _Entry(_Block):
    """An item of `clusters`, `users` or `contexts`. Its block is checked only if it is chosen."""

    model_config = ConfigDict(extra="allow")

    name: str = ""


class _File(_Block):
    current_context: str = ""
    clusters: list[_Entry] = []
    users: list[_Entry] = []
    contexts: list[_Entry] = []


@dataclass(frozen=True, kw_only=True)
class Context:
    """One context with its cluster and user, whose paths are absolute."""

    name: str = ""
    namespace: str = "default"
    cluster: Cluster
    user: User


_B = TypeVar("_B", bound=_Block)


def load(paths: str, context_name: str | None = None) -> Context:
    """Returns the named or else the current context of a list of files in the form of $KUBECONFIG.

    The first file that sets `current-context`, or has an entry of some name, wins. Missing files are skipped.
    """
    listed = [Path(os.path.abspath(os.path.expanduser(path))) for path in paths.split(os.pathsep) if path]
    files = {path: _read(path) for path in listed if path.exists()}
    if not files:
        raise ConfigError("the file does not exist; set --kubeconfig or $KUBECONFIG to one that does")
    name = context_name or next((file.current_context for file in files.values() if file.current_context), "")
    if not name:
        raise ConfigError("no current-context is set; choose one with `kubectl config use-context`")
    context, _ = _find(files, "context", name, _Context)
    cluster, folder = _find(files, "cluster", context.cluster, Cluster)
    if not cluster.server:
        raise ConfigError(f"the cluster {excerpt(context.cluster)} has no server; add its address")
    _resolve_paths(cluster, ["certificate_authority"], folder)
    user = User.model_validate({})
    if context.user:
        user, folder = _find(files, "user", context.user, User)
        _resolve_paths(user, ["token_file", "client_certificate", "client_key"], folder)
        if user.exec and os.sep in user.exec.command:  # a bare name is looked up in $PATH
            _resolve_paths(user.exec, ["command"], folder)
    return Context(name=name, namespace=context.namespace or "default", cluster=cluster, user=user)


def _read(path: Path) -> _File:
    """Parses one file. Errors give a place and never quote the file, which holds secrets."""
    try:
        document = next(yaml.load_all(path.read_bytes(), yaml.CSafeLoader), None)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        raise ConfigError(
            f"{path} is not valid YAML{f' at line {mark.line + 1}' if mark else ''}; correct the file"
        ) from None
    return _validate(_File, document or {}, str(path))


def _validate(model: type[_B], block: object, where: str) -> _B:
    try:
        return model.model_validate(block)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "its top level"
        fault = "is missing" if first["type"] == "missing" else "is malformed"
        raise ConfigError(f"in {where}, {key} {fault}; correct the file") from None


def _find(files: dict[Path, _File], kind: str, name: str, model: type[_B]) -> tuple[_B, Path]:
    """Returns the first entry of that kind and name, and the folder of the file that has it."""
    for path, file in files.items():
        entries = [entry for entry in getattr(file, f"{kind}s") if entry.name == name]
        if len(entries) > 1:
            raise ConfigError(f"{path} has two {kind}s named {excerpt(name)}; remove one")
        if entries:
            where = f"the {kind} {excerpt(name)} of {path}"
            return _validate(model, getattr(entries[0], kind, {}), where), path.parent
    raise ConfigError(f"there is no {kind} named {excerpt(name)}; see `kubectl config get-{kind}s`")


def _resolve_paths(block: _Block, fields: Iterable[str], folder: Path) -> None:
    for field in fields:
        if path := getattr(block, field):
            setattr(block, field, str(folder / path))
