"""The kubelet's own list of pods, which includes the one that it is admitting."""

import logging
import re
import ssl
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath

import aiohttp

from gpuctl.agent.devices.host import Host
from gpuctl.config.agent import AgentSettings
from gpuctl.errors import InputError, RunError
from gpuctl.kube.client import Client
from gpuctl.kube.decoding import decode_page
from gpuctl.objects.meta import Loose
from gpuctl.objects.pods import Pod

log = logging.getLogger(__name__)

_TIMEOUT = aiohttp.ClientTimeout(total=3)


def kubelet_url(node: Loose | None) -> str:
    """Where the Node says that its kubelet listens."""
    status = node.status if node else {}
    internal = (a["address"] for a in status.get("addresses", ()) if a["type"] == "InternalIP")
    host = next(internal, "127.0.0.1")
    port = status.get("daemonEndpoints", {}).get("kubeletEndpoint", {}).get("Port") or 10250
    return f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"


def missing_right(node: Loose | None) -> str:
    """The advice for a kubelet that refuses. Before 1.33 its pods have no right of their own.

    See https://kep.k8s.io/2862.
    """
    version = (node.status.get("nodeInfo") or {}).get("kubeletVersion") if node else None
    found = re.match(r"v?1\.(\d+)", str(version))
    if found and int(found[1]) < 33:
        return (
            f"a kubelet of 1.{found[1]} wants get on nodes/proxy; apply "
            f"`gpuctl manifests --oldest-kubelet 1.{found[1]}` (oldestKubelet in the chart)"
        )
    return "grant get on nodes/pods"


class KubeletApi:
    """Reads the kubelet's `/pods` over TLS, with the agent's own credentials."""

    def __init__(
        self, settings: AgentSettings, client: Client, node: Callable[[], Loose | None], host: Host
    ) -> None:
        self._settings, self._client, self._node, self._host = settings, client, node, host
        self._tls = client.access.tls(ca_file=settings.kubelet_ca_file or None, verify=True)
        self._may_skip_check = settings.kubelet_tls == "auto" and not settings.kubelet_ca_file
        self._url = ""

    async def pods(self) -> list[Pod]:
        """All that can be read: one that cannot must not keep the others from their cards."""
        if (node := self._node()) or not self._url:  # a deleted Node leaves the last address
            self._url = self._settings.kubelet_url.rstrip("/") or kubelet_url(node)
        for tls in self._ways_to_trust():
            try:
                pods = await self._get(tls)
            except aiohttp.ClientConnectorCertificateError as error:
                problem = error.certificate_error
                continue
            # Whoever shows another certificate later must not be sent the token unchecked.
            self._tls, self._may_skip_check = tls, False
            return pods
        raise RunError(
            f"the certificate of the kubelet at {self._url} is not trusted ({problem}); "
            "give its CA with --kubelet-ca-file"
        )

    def _ways_to_trust(self) -> Iterator[ssl.SSLContext]:
        """First the one that last worked. The rest are made anew, as certificates rotate."""
        yield self._tls
        if self._settings.kubelet_ca_file:
            return
        access = self._client.access
        yield access.tls(verify=True)
        own = next(filter(self._host.exists, self._self_signed_files()), None)
        if own is not None:
            pinned = access.tls(ca_file=str(self._host.local(own)), verify=True)
            pinned.check_hostname = False  # it names the host, and is this kubelet's alone
            yield pinned
        elif self._may_skip_check:
            log.warning(
                "the kubelet's certificate is neither the cluster's nor in its folder, and is "
                "accepted unchecked; give --kubelet-ca-file to check it url=%s",
                self._url,
            )
            yield access.tls(verify=False)

    def _self_signed_files(self) -> tuple[str, ...]:
        """Where a kubelet keeps the certificate that it has made for itself."""
        root = PurePosixPath(self._settings.pod_resources_folder).parent
        return f"{root}/pki/kubelet.crt", "/var/lib/kubelet/pki/kubelet.crt"

    async def _get(self, tls: ssl.SSLContext) -> list[Pod]:
        url, headers = f"{self._url}/pods", await self._client.headers()
        try:
            async with (
                aiohttp.ClientSession(timeout=_TIMEOUT) as session,
                session.get(url, headers=headers, ssl=tls, allow_redirects=False) as reply,
            ):
                if reply.status != 200:
                    fix = f"; {missing_right(self._node())}" if reply.status in (401, 403) else ""
                    raise RunError(f"{url} answered {reply.status}{fix}")
                return decode_page(await reply.read(), Pod).items or []
        except aiohttp.ClientConnectorCertificateError:
            raise
        except (aiohttp.ClientError, TimeoutError, ssl.SSLError, InputError) as error:
            raise RunError(f"cannot read {url}: {str(error) or 'no answer'}") from error
