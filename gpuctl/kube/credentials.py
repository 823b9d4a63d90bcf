"""Credentials that change while a program runs: from a token's file, a plugin or a provider.

The Python client's own runner of plugins only logs a failure, and then calls with no credentials.
See https://kubernetes.io/docs/reference/access-authn-authz/authentication/#client-go-credential-plugins.
"""

import base64
import math
import os
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from gpuctl.errors import RunError
from gpuctl.kube.kubeconfig import Cluster, Plugin
from gpuctl.objects.meta import Json

_CLUSTER_EXTENSION = "client.authentication.k8s.io/exec"


class Credentials(Struct, frozen=True):
    """What proves who calls. They are got again after `lifetime_s`, or after a 401."""

    authorization: str | None = None
    certificate_pem: str = ""
    """A client certificate and its key."""
    lifetime_s: float = 60.0


class _Issued(Struct, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: Annotated[datetime, Meta(tz=True)] | None = None


class _ExecCredential(Struct, rename="camel"):
    api_version: str
    status: _Issued


def read_token(path: Path, fallback: str = "") -> Credentials:
    """A bearer token that something else keeps current. `fallback` serves if the file is gone."""
    try:
        token = path.read_text(errors="replace").strip()
    except OSError as error:
        if not (token := fallback):
            raise RunError(f"cannot read the token in {path}: {error.strerror}") from error
    return Credentials(f"Bearer {token}")


def ask_provider(provider: Json, what: str) -> Credentials:
    """Log in with an `auth-provider`. The Python client refreshes its token, in `provider`."""
    from kubernetes.config.kube_config import KubeConfigLoader  # slow to import, and seldom needed

    alone = {
        "current-context": "",
        "contexts": [{"name": "", "context": {"cluster": "", "user": "user"}}],
        "clusters": [{"name": "", "cluster": {}}],
        "users": [{"name": "user", "user": {"auth-provider": provider}}],
    }
    loaded = SimpleNamespace(api_key={})
    try:
        KubeConfigLoader(alone).load_and_set(loaded)
    except Exception as error:  # it passes on whatever an identity provider causes
        raise RunError(f"cannot log in to {what}: {error}") from error
    if not loaded.api_key:
        raise RunError(f"the auth-provider of {what} gave no token; log in again")
    return Credentials(next(iter(loaded.api_key.values())))


def run_plugin(plugin: Plugin, cluster: Cluster) -> Credentials:
    """Log in with a plugin. Its stderr is the user's, since it may ask them to open a browser."""
    who = f"the login plugin {plugin.command}"
    interactive = plugin.interactive_mode != "Never" and os.isatty(0)
    if plugin.interactive_mode == "Always" and not interactive:
        raise RunError(f"{who} needs a terminal, and standard input is not one")
    try:
        done = subprocess.run(
            [plugin.command, *plugin.args],
            env=_environment(plugin, cluster, interactive),
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
    except (OSError, ValueError) as error:
        fix = " ".join(plugin.install_hint.split()) or "install it, or correct the kubeconfig"
        raise RunError(f"cannot run {who}: {getattr(error, 'strerror', error)}; {fix}") from error
    if done.returncode:
        raise RunError(f"{who} failed with exit code {done.returncode}; log in again")
    try:
        reply = msgspec.json.decode(done.stdout, type=_ExecCredential)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise RunError(f"{who} printed no ExecCredential: {error}") from error
    if reply.api_version != plugin.api_version:
        raise RunError(
            f"{who} answered in {reply.api_version}, but the kubeconfig says {plugin.api_version}; "
            "correct its apiVersion"
        )
    issued = reply.status
    certificate, key = issued.client_certificate_data, issued.client_key_data
    if not (issued.token or certificate) or bool(certificate) != bool(key):
        raise RunError(f"{who} gave neither a token nor a certificate with its key")
    expires = issued.expiration_timestamp
    return Credentials(
        f"Bearer {issued.token}" if issued.token else None,
        certificate and f"{certificate}\n{key}",
        (expires - datetime.now(UTC)).total_seconds() if expires else math.inf,
    )


def _environment(plugin: Plugin, cluster: Cluster, interactive: bool) -> dict[str, str]:
    environment = dict(os.environ)
    # The one-file executable's libraries would shadow the plugin's own:
    # https://pyinstaller.org/en/stable/runtime-information.html#ld-library-path-libpath-considerations
    if getattr(sys, "frozen", False):
        environment.pop("LD_LIBRARY_PATH", None)
        if original := environment.pop("LD_LIBRARY_PATH_ORIG", None):
            environment["LD_LIBRARY_PATH"] = original
    spec: Json = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _cluster_info(cluster)
    asked = {"kind": "ExecCredential", "apiVersion": plugin.api_version, "spec": spec}
    environment |= {each.name: each.value for each in plugin.env}
    return environment | {"KUBERNETES_EXEC_INFO": msgspec.json.encode(asked).decode()}


def _cluster_info(cluster: Cluster) -> Json:
    info: Json = msgspec.to_builtins(cluster)
    if path := info.pop("certificate-authority", None):
        info.setdefault(
            "certificate-authority-data", base64.b64encode(Path(path).read_bytes()).decode()
        )
    info.pop("extensions", None)
    own = (each.extension for each in cluster.extensions if each.name == _CLUSTER_EXTENSION)
    return info | {"config": next(own, None)}
