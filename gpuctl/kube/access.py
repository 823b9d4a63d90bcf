"""Finding the cluster and the credentials for it, as kubectl does."""

import os
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gpuctl.errors import InputError, RunError

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


@dataclass(frozen=True)
class Access:
    server: str
    ca_file: str | None = None
    verify: bool = True
    cert_file: str | None = None
    key_file: str | None = None
    server_name: str | None = None
    proxy: str | None = None
    authorization: Callable[[], str | None] = lambda: None
    """The current Authorization header. It may block: tokens rotate, and login plugins run."""

    def tls(self, *, ca_file: str | None = None, verify: bool | None = None) -> ssl.SSLContext:
        """A context with the client certificate. The arguments are for a kubelet."""
        try:
            context = ssl.create_default_context(cafile=ca_file or self.ca_file)
            if not (self.verify if verify is None else verify):
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            # Go, and so kubectl, accepts the loosely formed CAs that many clusters have.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            if self.cert_file:
                context.load_cert_chain(self.cert_file, self.key_file)
        except OSError as error:
            raise InputError(f"cannot load the certificates for {self.server}: {error}") from error
        return context


def find_access(kubeconfig: str = "", context: str = "") -> Access:
    """In order: the given file, `KUBECONFIG`, `~/.kube/config`, the pod's service account."""
    if kubeconfig and not Path(kubeconfig).exists():
        raise InputError(f"kubeconfig {kubeconfig} does not exist; check --kubeconfig")
    listed = kubeconfig or os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")  # noqa: PTH111
    files = [name for name in listed.split(os.pathsep) if name and os.path.isfile(name)]  # noqa: PTH113
    if files:
        return _from_kubeconfig(os.pathsep.join(files), context)
    host, token = os.environ.get("KUBERNETES_SERVICE_HOST"), _SERVICE_ACCOUNT / "token"
    if not host or not token.exists():
        raise RunError("no cluster is configured; pass --kubeconfig FILE or set KUBECONFIG")
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    return Access(
        server=f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
        ca_file=str(_SERVICE_ACCOUNT / "ca.crt"),
        authorization=lambda: f"Bearer {token.read_text().strip()}",
    )


def _from_kubeconfig(files: str, context: str) -> Access:
    # Slow to import, and an agent in a pod must be back at its kubelet at once.
    from kubernetes import client, config

    loaded = client.Configuration()
    try:
        config.load_kube_config(files, context or None, loaded, persist_config=False)
    except Exception as error:  # the loader passes on whatever a malformed file causes
        detail = " ".join(str(error).split())
        raise InputError(f"cannot use kubeconfig {files}: {detail}") from error

    def authorization() -> str | None:
        if loaded.refresh_api_key_hook is not None:
            loaded.refresh_api_key_hook(loaded)
        header: str | None = loaded.api_key.get("BearerToken") or loaded.api_key.get(
            "authorization"
        )
        return header

    return Access(
        server=loaded.host.rstrip("/"),
        ca_file=loaded.ssl_ca_cert,
        verify=loaded.verify_ssl,
        cert_file=loaded.cert_file,
        key_file=loaded.key_file,
        server_name=loaded.tls_server_name,
        proxy=loaded.proxy,
        authorization=authorization,
    )
