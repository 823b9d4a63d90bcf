"""Finding the cluster and the credentials for it, as kubectl does."""

import base64
import os
import ssl
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from gpuctl.errors import InputError, RunError
from gpuctl.kube.credentials import Credentials, ask_provider, read_token, run_plugin
from gpuctl.kube.kubeconfig import Context, User, choose_context
from gpuctl.kube.proxy import choose_proxy, is_loopback, split_url
from gpuctl.text import quoted

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


@dataclass
class Access:
    """How to reach one API server, and as whom."""

    server: str
    context: str = ""
    """The kubeconfig context's name. Empty for a pod's service account."""
    namespace: str = "default"
    """Where kubectl would look when it is given no `-n`."""
    ca_file: str | None = None
    ca_pem: str = field(default="", repr=False)
    """In place of `ca_file`."""
    verify: bool = True
    certificate_pem: str = field(default="", repr=False)
    """A client certificate and its key."""
    server_name: str | None = None
    proxy: str | None = None
    impersonation: tuple[tuple[str, str], ...] = ()
    """Headers for every call."""
    issue: Callable[[], Credentials] = Credentials
    credentials: Credentials = field(default=Credentials(), repr=False)
    """Those of the latest `log_in`."""

    def log_in(self) -> None:
        """Renew `credentials`. It may block: tokens are read from files, and login plugins run."""
        issued = self.issue()
        texts = (issued.authorization or "", *(value for _, value in self.impersonation))
        if not "".join(texts).isprintable():
            raise RunError(f"the credentials for {self.server} hold a line break; remove it")
        self.credentials = issued

    def tls(self, *, ca_file: str | None = None, verify: bool | None = None) -> ssl.SSLContext:
        """A context with the client certificate. The arguments are for a kubelet."""
        try:
            context = ssl.create_default_context(
                cafile=ca_file or self.ca_file, cadata=None if ca_file else self.ca_pem or None
            )
            if not (self.verify if verify is None else verify):
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            # Go accepts the loosely formed CAs that many clusters have, and trusts any
            # certificate of the bundle, where OpenSSL wants the chain to end in a self-signed one.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            if pem := self.certificate_pem or self.credentials.certificate_pem:
                with tempfile.NamedTemporaryFile("w") as file:  # ssl loads a key from a file only
                    print(pem, file=file, flush=True)
                    context.load_cert_chain(file.name, password="")
        except OSError as error:
            raise InputError(f"cannot load the certificates for {self.server}: {error}") from error
        return context


def find_access(kubeconfig: str = "", context: str = "") -> Access:
    """The cluster to call. In order: the given file, `KUBECONFIG`, `~/.kube/config`, the pod's."""
    if kubeconfig and not Path(kubeconfig).exists():
        raise InputError(f"kubeconfig {kubeconfig} does not exist; check --kubeconfig")
    listed = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")  # noqa: PTH111
    files = [
        Path(name) for name in ([kubeconfig] if kubeconfig else listed.split(os.pathsep)) if name
    ]
    if chosen := choose_context(files, context):
        return _from_context(chosen)
    host, token = os.environ.get("KUBERNETES_SERVICE_HOST"), _SERVICE_ACCOUNT / "token"
    if not host or not token.exists():
        if found := [str(file) for file in files if file.exists()]:
            raise InputError(
                f"kubeconfig {os.pathsep.join(found)} has no current-context; pass --context NAME"
            )
        raise RunError("no cluster is configured; pass --kubeconfig FILE or set KUBECONFIG")
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    own = _SERVICE_ACCOUNT / "namespace"
    return Access(
        server=f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
        namespace=own.read_text().strip() if own.exists() else "default",
        ca_file=str(_SERVICE_ACCOUNT / "ca.crt"),
        issue=lambda: read_token(token),
    )


def _from_context(context: Context) -> Access:
    cluster, user = context.cluster, context.user
    url = split_url(cluster.server, f"the server of context {quoted(context.name)}")
    server = url._replace(query="", fragment="").geturl().rstrip("/")
    proxy = choose_proxy(server, cluster.proxy_url, os.environ)
    what = f"context {quoted(context.name)}"
    ca_pem, certificate_pem = "", ""
    if url.scheme == "https":
        ca_pem = _pem(cluster.certificate_authority_data, cluster.certificate_authority, what)
        certificate_pem = _certificate(user, what)

    def issue() -> Credentials:
        if url.scheme == "http" and (proxy or not is_loopback(server)):
            return Credentials()  # they would cross the network in the clear
        if user.token_file:
            return read_token(Path(user.token_file), user.token)
        if user.token:
            return Credentials(f"Bearer {user.token}")
        if user.username:
            secret = base64.b64encode(f"{user.username}:{user.password}".encode()).decode()
            return Credentials(f"Basic {secret}")
        if user.auth_provider:
            return ask_provider(user.auth_provider, what)
        if user.plugin and not certificate_pem:
            return run_plugin(user.plugin, cluster)
        return Credentials()

    return Access(
        server=server,
        context=context.name,
        namespace=context.namespace,
        ca_pem=ca_pem,
        verify=not cluster.insecure_skip_tls_verify,
        certificate_pem=certificate_pem,
        server_name=cluster.tls_server_name or None,
        proxy=proxy,
        impersonation=tuple(_impersonation(user)),
        issue=issue,
    )


def _certificate(user: User, what: str) -> str:
    """The user's client certificate with its key, if it has one."""
    certificate = _pem(user.client_certificate_data, user.client_certificate, what)
    return certificate and f"{certificate}\n{_pem(user.client_key_data, user.client_key, what)}"


def _pem(data: str, path: str, what: str) -> str:
    """What a kubeconfig gives either in Base64 or as a file. Blank if it gives neither."""
    if not (data or path):
        return ""
    try:
        content = base64.b64decode(data) if data else Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot use {what}: cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"cannot use {what}: its certificate data is not Base64") from error
    if b"-----BEGIN" not in content:
        raise InputError(f"cannot load the certificates of {what}: {path or 'its data'} is not PEM")
    return content.decode("ascii", errors="ignore")


def _impersonation(user: User) -> Iterator[tuple[str, str]]:
    """The headers that act as another user.

    https://kubernetes.io/docs/reference/access-authn-authz/user-impersonation/
    """
    if user.as_user:
        yield "Impersonate-User", user.as_user
    if user.as_uid:
        yield "Impersonate-Uid", user.as_uid
    for group in user.as_groups:
        yield "Impersonate-Group", group
    for key, values in user.as_user_extra.items():
        for value in values:
            yield f"Impersonate-Extra-{quote(key, safe='')}", value
