"""Choosing a context from kubeconfig files by kubectl's rules, which the Python client's are not.

The first file that sets `current-context` decides it, and the first that defines a name gives
that whole entry. A relative path starts at the file that holds it. See
https://kubernetes.io/docs/concepts/configuration/organize-cluster-access-kubeconfig/#merging-kubeconfig-files.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from msgspec import Struct, field

from gpuctl.errors import InputError
from gpuctl.files.yaml_values import yaml_documents
from gpuctl.objects.meta import Json, typed
from gpuctl.text import listed, quoted

T = TypeVar("T")

_PATHS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class Named(Struct):
    """An extension of a cluster, or a variable of a login plugin."""

    name: str
    value: str = ""
    extension: Any = None


class Cluster(Struct, rename="kebab", omit_defaults=True):
    """Where an API server is, and how to trust it."""

    server: str
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    extensions: tuple[Named, ...] = ()


class Plugin(Struct, rename="camel"):
    """A program that prints credentials: a user's `exec`."""

    command: str
    api_version: str
    args: tuple[str, ...] = ()
    env: tuple[Named, ...] = ()
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: Literal["Never", "IfAvailable", "Always"] = "IfAvailable"


class User(Struct, rename="kebab", omit_defaults=True):
    """Credentials, and whom to impersonate with them."""

    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    token: str = ""
    token_file: str = field(default="", name="tokenFile")
    username: str = ""
    password: str = ""
    auth_provider: Json | None = None
    plugin: Plugin | None = field(default=None, name="exec")
    as_user: str = field(default="", name="as")
    as_uid: str = ""
    as_groups: tuple[str, ...] = ()
    as_user_extra: dict[str, tuple[str, ...]] = {}


class Context(Struct):
    """A context with the entries that it names."""

    name: str
    namespace: str
    cluster: Cluster
    user: User


class _References(Struct):
    cluster: str = ""
    user: str = ""
    namespace: str = ""


class _File(Struct, rename="kebab"):
    current_context: str = ""
    contexts: list[Json] = []
    clusters: list[Json] = []
    users: list[Json] = []


class _Entries:
    """The contexts, clusters or users of all the files. Only one that is used is checked."""

    def __init__(self, noun: str, files: dict[Path, _File]) -> None:
        self._noun = noun
        self._found: dict[str, tuple[Path, object]] = {}
        for path, file in files.items():
            own: dict[str, tuple[Path, object]] = {}
            for entry in getattr(file, f"{noun}s"):
                if (name := str(entry.get("name") or "")) in own:
                    raise InputError(f"{path} has two {noun}s named {quoted(name)}; remove one")
                own[name] = path, entry.get(noun) or {}
            self._found = own | self._found

    def __contains__(self, name: str) -> bool:
        return name in self._found

    def read(self, name: str, kind: type[T], searched: str) -> T:
        if name not in self:
            known = listed(sorted(self._found), 10) or "none"
            raise InputError(
                f"there is no {self._noun} {quoted(name)} in {searched}; it has {known}"
            )
        path, body = self._found[name]
        if isinstance(body, dict):
            body = _anchored(body, path.absolute().parent)
        return typed(body, kind, f"{path}, {self._noun} {quoted(name)}")


def choose_context(paths: Sequence[Path], name: str = "") -> Context | None:
    """The named context, or else the current one. None if the files set none, or do not exist."""
    files = {path: file for path in dict.fromkeys(paths) if (file := _read(path)) is not None}
    name = name or next(filter(None, (file.current_context for file in files.values())), "")
    if not name:
        return None
    searched = "kubeconfig " + os.pathsep.join(map(str, paths))
    contexts, clusters, users = (_Entries(noun, files) for noun in ("context", "cluster", "user"))
    names = contexts.read(name, _References, searched)
    cluster = clusters.read(names.cluster, Cluster, searched)
    user = users.read(names.user, User, searched) if names.user in users else User()
    if not user.as_user and (user.as_uid or user.as_groups or user.as_user_extra):
        raise InputError(f"{searched}: user {quoted(names.user)} impersonates no name; add `as`")
    return Context(name, names.namespace or "default", cluster, user)


def _read(path: Path) -> _File | None:
    try:
        text = path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"cannot read kubeconfig {path}: {error.strerror}") from error
    _, document = next(yaml_documents(text, f"kubeconfig {path}"), (1, {}))
    return typed(document, _File, f"kubeconfig {path}")


def _anchored(entry: Json, folder: Path) -> Json:
    """The entry with its paths made absolute. A command with no slash is looked for in PATH."""

    def absolute(value: object) -> object:
        return os.path.normpath(folder / value) if isinstance(value, str) and value else value

    entry = {key: absolute(value) if key in _PATHS else value for key, value in entry.items()}
    if isinstance(plugin := entry.get("exec"), dict) and os.sep in str(plugin.get("command")):
        entry["exec"] = plugin | {"command": absolute(plugin["command"])}
    return entry
