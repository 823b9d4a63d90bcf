"""Which kube-scheduler suits a cluster, and which rights its kubelets ask of the agent."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from gpuctl.errors import InputError, RunError
from gpuctl.kube import paths
from gpuctl.objects import resource_claims
from gpuctl.objects.installation import Release, read_release
from gpuctl.objects.meta import Json, Wire
from gpuctl.text import quoted

if TYPE_CHECKING:
    from gpuctl.kube.client import Client

OLDEST_MINOR = 31  # the first whose custom resources can be selected by field
ASSUMED_VERSION = "1.34.3"
FINE_GRAINED_MINOR = 33
"""The first whose kubelet lets `nodes/pods` stand for `nodes/proxy`: https://kep.k8s.io/2862"""

GOOD_PATCHES = {31: 4, 32: 2, 33: 4, 34: 3, 35: 4, 36: 3}
"""By minor version, a patch that gpuctl has run with, or whose source it was checked against."""
# These can preempt in a tight loop: https://github.com/kubernetes/kubernetes/pull/134400
BAD_RELEASES = (Release(34, 0), Release(34, 1))

_PATIENCE_S = 3.0


def release_of(version: str, source: str) -> Release:
    """The release that a flag or a server, named by `source`, gives."""
    if (release := read_release(version)) is None:
        raise InputError(f"{source} is {quoted(version)}; write such as {ASSUMED_VERSION}")
    return release


def scheduler_version(version: str, source: str = "--kubernetes-version") -> str:
    """The tag of kube-scheduler's image. A version with no patch gets a good one."""
    minor, patch = release_of(version, source)
    if minor < OLDEST_MINOR:
        raise InputError(f"{source} is {version}; gpuctl needs 1.{OLDEST_MINOR} or later")
    return f"v1.{minor}.{GOOD_PATCHES.get(minor, 0) if patch is None else patch}"


def require_dra(version: str) -> None:
    """Refuse `handOff: dra` for a release that lacks the API."""
    if release_of(version, "the version").minor < resource_claims.OLDEST_MINOR:
        raise InputError(
            f"handOff is dra, which needs Kubernetes 1.{resource_claims.OLDEST_MINOR} or later, "
            f"and this is {version}; use device-plugin"
        )


class _NodeInfo(Wire):
    kubelet_version: str = ""


class _NodeStatus(Wire):
    node_info: _NodeInfo | None = None


class _Node(Wire):
    status: _NodeStatus | None = None


async def ask_cluster(
    client: "Client", oldest_kubelet: str, warn: Callable[[str], None]
) -> tuple[str, str]:
    """The version that the scheduler should have and, unless it is given, the oldest kubelet's.

    Raises `RunError` within a few seconds if the cluster does not answer.
    """
    answer = await client.get("/version", Json, timeout_s=_PATIENCE_S)
    version = str(answer.get("gitVersion", ""))
    if (release := read_release(version)) is None:
        raise RunError(f"it calls its version {quoted(version)}")
    # An API server can serve the APIs of an older release: https://kep.k8s.io/4330
    emulated = read_release(f"1.{answer.get('emulationMinor')}") or release
    if emulated.minor != release.minor or release in BAD_RELEASES:
        version = f"1.{emulated.minor}"
    try:
        return version, oldest_kubelet or await _oldest_kubelet(client)
    except RunError as error:
        warn(
            f"if a kubelet is older than 1.{FINE_GRAINED_MINOR}, give --oldest-kubelet. "
            f"The nodes could not be listed: {error}"
        )
        return version, ""


async def _oldest_kubelet(client: "Client") -> str:
    nodes = await client.items(paths.nodes(), _Node)
    infos = [node.status.node_info for node in nodes if node.status and node.status.node_info]
    minors = [each.minor for info in infos if (each := read_release(info.kubelet_version))]
    return f"1.{min(minors)}" if minors else ""
