"""Which proxy reaches a cluster, by Go's rules. Python's own know no CIDR, and proxy loopback.

See https://pkg.go.dev/golang.org/x/net/http/httpproxy#Config.
"""

import contextlib
import ipaddress
from collections.abc import Mapping
from urllib.parse import SplitResult, urlsplit

from gpuctl.errors import InputError

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def choose_proxy(server: str, proxy_url: str, environ: Mapping[str, str]) -> str | None:
    """The kubeconfig's `proxy_url`, else the environment's unless it exempts the server."""

    def variable(name: str) -> str:
        return environ.get(name.upper()) or environ.get(name, "")

    source, target = "the kubeconfig's proxy-url", split_url(server, "the kubeconfig's server")
    if not proxy_url:
        source = f"{target.scheme}_proxy".upper()
        proxy_url = variable(source.lower())
        if not proxy_url or is_loopback(server) or _exempts(variable("no_proxy"), target):
            return None
    if proxy_url.startswith("socks"):
        raise InputError(
            f"{source} is a SOCKS proxy, which gpuctl cannot use; give an HTTP proxy, or run "
            "`kubectl proxy` and use a context whose server is http://127.0.0.1:8001"
        )
    return split_url(proxy_url, source).geturl()


def split_url(url: str, source: str) -> SplitResult:
    """Parse a URL.

    As in kubectl, no scheme means http. An error leaves out the URL, which may hold a secret.
    """
    with contextlib.suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    raise InputError(f"{source} is not a URL; write it as https://HOST:PORT or http://HOST:PORT")


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    return host == "localhost" or bool((address := _address(host)) and address.is_loopback)


def _address(host: str) -> _Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _exempts(no_proxy: str, server: SplitResult) -> bool:
    host, port = server.hostname or "", server.port or (443 if server.scheme == "https" else 80)
    address = _address(host)

    def matches(rule: str) -> bool:
        if "/" in rule:
            return address is not None and address in ipaddress.ip_network(rule, strict=False)
        if _address(rule):  # the colons of a bare IPv6 address are no port
            return _address(rule) == address
        parts = urlsplit(f"//{rule}")
        name = parts.hostname or ""
        if not name or parts.port not in (None, port):
            return False
        if address is not None:
            return _address(name) == address
        if name.startswith((".", "*.")):
            return host.endswith(name.removeprefix("*"))
        return host == name or host.endswith(f".{name}")

    for rule in map(str.strip, no_proxy.split(",")):
        with contextlib.suppress(ValueError):  # Go ignores a rule that it cannot read
            if rule == "*" or matches(rule):
                return True
    return False
