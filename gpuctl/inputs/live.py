"""Reading a cluster into a dump."""

import asyncio
from datetime import UTC, datetime

from msgspec import Raw

from gpuctl.inputs.files.documents import Item
from gpuctl.inputs.snapshots import Listing
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client, tolerate
from gpuctl.objects import gpus, names
from gpuctl.objects.dialects import instaslice, koordinator
from gpuctl.objects.dialects.dra import objects as dra
from gpuctl.objects.dialects.dra.cluster import DOMAIN_GROUP
from gpuctl.objects.groups import POD_GROUP_VERSIONS, may_be_member
from gpuctl.objects.installation import SCHEDULER_LABELS, SchedulerProblem, scheduler_problem
from gpuctl.objects.meta import Json
from gpuctl.scheduling.rules import KINDS

_Kind = tuple[str, str, str]
"""An API version, a kind and its plural."""

_GPUPODS = (names.API_VERSION, "GpuPod", "gpupods")
_CARDS = (("v1", "Node", "nodes"), (names.API_VERSION, "GpuNode", "gpunodes"), _GPUPODS)
_QUEUES = (names.API_VERSION, "GpuQueue", "gpuqueues")
_LEDGER = (gpus.API_VERSION, "Gpu", "gpus")
_OTHER_SYSTEMS = (
    (f"{instaslice.GROUP}/v1alpha1", "Instaslice", "instaslices"),
    (f"{koordinator.GROUP}/v1alpha1", "Device", "devices"),
    (f"{DOMAIN_GROUP}/v1beta1", "ComputeDomain", "computedomains"),
)
_DRA_VERSIONS = ("v1", "v1beta2", "v1beta1")
_TAINT_RULE_VERSIONS = ("v1", "v1beta2", "v1alpha3")
_DRA_KINDS = {
    "ResourceSlice": "resourceslices",
    "DeviceClass": "deviceclasses",
    "ResourceClaim": "resourceclaims",
    "ResourceClaimTemplate": "resourceclaimtemplates",
}
_RULES = (
    ("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets"),
    *((f"{k.group}/{k.version}".lstrip("/"), k.kind, k.plural) for k in KINDS),
)
"""What is missing of these makes a pod's own answer unknown, and needs no warning."""


async def read_cluster(
    client: Client, *, ledger: bool = False, own_namespace: str | None = None
) -> Listing:
    """List what the commands need. Only pods are required, and the rest may be forbidden.

    Given `own_namespace`, a user who may not list all pods gets that namespace's and no nodes.
    """
    dump = Listing(context=client.access.context)

    async def optional(kind: _Kind) -> list[Item]:
        api_version, name, plural = kind
        prefix = f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
        path = paths.path(prefix, plural, dump.only_namespace)
        try:
            found = await client.items(path, Raw)
        except ApiError as error:
            if error.status != 404 and (kind in (*_CARDS, _LEDGER, _QUEUES) or error.status != 403):
                dump.warnings.append(f"cannot list {name}s, so they are left out: {error}")
            return []
        dump.complete.update([name] if kind in _RULES else [])
        return [Item(path, api_version, name, raw) for raw in found]

    async def of_dra(versions: tuple[str, ...], plurals: dict[str, str]) -> list[Item]:
        """DRA's objects, in the newest version that has any. Before 1.34 there is no v1."""
        for version in () if dump.only_namespace else versions:
            kinds = ((f"{dra.GROUP}/{version}", *each) for each in plurals.items())
            if any(lists := await asyncio.gather(*map(optional, kinds))):
                return [item for items in lists for item in items]
        return []

    kinds = (*_CARDS, *_OTHER_SYSTEMS, *((_LEDGER,) if ledger else (*_RULES, _QUEUES)))
    try:
        pods = await client.items(paths.pods(), Raw, paths.LIVE_PODS)
    except ApiError as error:
        if error.status != 403 or own_namespace is None:
            raise
        dump.only_namespace, kinds = own_namespace, (_GPUPODS,)
        pods = await client.items(paths.pods(own_namespace), Raw, paths.LIVE_PODS)
    others = await asyncio.gather(
        *map(optional, kinds),
        of_dra(_DRA_VERSIONS, _DRA_KINDS),
        of_dra(_TAINT_RULE_VERSIONS, {"DeviceTaintRule": "devicetaintrules"}),
    )
    for raw in pods:
        dump.add(Item(paths.pods(), "v1", "Pod", raw))
    if not ledger and any(map(may_be_member, dump.pods.values())):
        versions = ((group, v) for group, known in POD_GROUP_VERSIONS.items() for v in known)
        pod_groups = (
            (f"{group}/{version}", "PodGroup", "podgroups") for group, version in versions
        )
        others += await asyncio.gather(*map(optional, pod_groups))
        await _add_succeeded_members(client, dump)
    for item in (item for items in others for item in items):
        dump.add(item)
    if not dump.only_namespace:
        dump.scheduler_problem = await _scheduler_problem(client, dump)
    return dump


async def _add_succeeded_members(client: Client, dump: Listing) -> None:
    """They count towards a group's minimum, which matters only while other members wait."""
    waiting = (pod for pod in dump.pods.values() if not pod.spec.node_name and may_be_member(pod))
    for namespace in sorted({pod.namespace for pod in waiting}):
        for raw in await client.items(paths.pods(namespace), Raw, paths.SUCCEEDED_PODS):
            dump.add(Item(paths.pods(), "v1", "Pod", raw))


async def _scheduler_problem(client: Client, dump: Listing) -> SchedulerProblem | None:
    own = (p for p in dump.pods.values() if SCHEDULER_LABELS.items() <= p.metadata.labels.items())
    namespace = next((pod.namespace for pod in own), names.NAMESPACE)
    selector = {"labelSelector": ",".join(map("=".join, SCHEDULER_LABELS.items()))}
    with tolerate(403, 404):
        pods = await client.items(paths.pods(namespace), Json, selector)
        lease = await client.find(paths.leases(namespace, names.SCHEDULER_LEASE), Json)
        version = await client.find("/version", Json) or {}
        return scheduler_problem(lease, pods, version.get("gitVersion", ""), datetime.now(UTC))
    return None
