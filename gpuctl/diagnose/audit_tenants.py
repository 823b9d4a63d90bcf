"""The checks of `gpuctl audit` that concern tenants: quotas, and cards seen with no booking."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct

from gpuctl.core.model.inventory import GPUCTL
from gpuctl.diagnose.audit import Finding
from gpuctl.errors import InputError
from gpuctl.inputs.dump import Dump
from gpuctl.inputs.model import Snapshot
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client
from gpuctl.objects import installation, quantity, variables, visibility
from gpuctl.objects.admission import ResourceQuota
from gpuctl.objects.meta import Json, Loose, Metadata, Object, typed
from gpuctl.objects.pods import Pod
from gpuctl.objects.visibility import GuardedPod
from gpuctl.scheduling.rules.amounts import ONE, thousandths
from gpuctl.scheduling.rules.holdings import CARDS, MEMORY, Holdings, read_demand
from gpuctl.scheduling.rules.quotas import pod_usage

_POLICIES = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies"


class Tenancy(Struct):
    """What these checks read beside the dump."""

    quotas: list[ResourceQuota] = []
    pods: list[GuardedPod] = []
    """Those to look at for unbooked containers. A dump does not keep their variables."""
    unchecked: list[str] = []


def tenancy_of(dump: Dump) -> Tenancy:
    stored = dump.others["", "ResourceQuota"].items()
    return Tenancy([typed(raw, ResourceQuota, f"ResourceQuota {key}") for key, raw in stored])


async def read_tenancy(client: Client, own_namespace: str, *, every_pod: bool) -> Tenancy:
    """Without `every_pod`, it has only the pods that the guard should have seen."""
    found = Tenancy()
    try:
        found.quotas = await client.items(paths.path("/api/v1", "resourcequotas"), ResourceQuota)
    except ApiError as error:
        found.unchecked.append(f"quotas: {error}")
    try:
        found.pods = await _guarded_pods(client, own_namespace, every_pod=every_pod)
    except ApiError as error:
        if every_pod:
            raise
        found.unchecked.append(f"whether pods have escaped the guard on the cards: {error}")
    return found


async def _guarded_pods(client: Client, own_namespace: str, *, every_pod: bool) -> list[GuardedPod]:
    guard = await client.find(f"{_POLICIES}/{installation.CARD_GUARD}", Loose)
    if guard is None and not every_pod:
        return []
    since = (guard.metadata.creation_timestamp or "") if guard and not every_pod else ""
    spared = {own_namespace, *visibility.SYSTEM_NAMESPACES, *(_spared(guard.spec) if guard else ())}
    for each in await client.items(paths.namespaces(), Object):
        if each.metadata.labels.get(installation.SEE_GPUS_LABEL) == "true":
            spared.add(each.metadata.name)
    return [
        pod
        for pod in await client.items(paths.pods(), GuardedPod, paths.LIVE_PODS)
        if pod.metadata.namespace not in spared and (pod.metadata.creation_timestamp or "") >= since
    ]


def _spared(policy: Json) -> Iterator[str]:
    """The namespaces that the installed policy leaves out, among them gpuctl's own."""
    selector = policy.get("matchConstraints", {}).get("namespaceSelector", {})
    for term in selector.get("matchExpressions", ()):
        if (term["key"], term["operator"]) == ("kubernetes.io/metadata.name", "NotIn"):
            yield from term["values"]


def escaped(pods: Iterable[GuardedPod], dump: Dump, snapshot: Snapshot) -> Iterator[Finding]:
    """The pods on gpuctl's nodes that may see cards which they have not booked."""
    for pod in pods:
        name = pod.spec.node_name
        if (node := snapshot.ledger.node(name)) and node.cards and node.system == GPUCTL:
            offered = _offered(dump, name)
            ways = [*visibility.requests_for_cards(pod, offered), *_by_image(pod, offered)]
            if ways and not visibility.is_exempt(pod, offered):
                message = f"it escaped the guard: {ways[0]}; delete the pod, for a guarded one"
                yield Finding(name, "unguarded", (_key(pod.metadata),), message)


def losing_sight(pods: Iterable[GuardedPod], dump: Dump, snapshot: Snapshot) -> Iterator[Finding]:
    """The pods, on any node, whose replacements the guard would refuse or keep from the cards."""
    for pod in pods:
        name, key = pod.spec.node_name, (_key(pod.metadata),)
        node = snapshot.ledger.node(name)
        offered = _offered(dump, name) if node and node.system == GPUCTL else None
        if visibility.is_exempt(pod, offered):
            continue
        if request := next(visibility.requests_for_cards(pod, offered), None):
            yield Finding(name, "refused", key, f"{request}, with no booking")
        elif node and node.cards and (way := next(_by_image(pod, offered), None)):
            yield Finding(name, "hidden", key, way)


def _by_image(pod: GuardedPod, offered: set[str] | None) -> Iterator[str]:
    for container in visibility.left_to_image(pod, offered):
        yield (
            f"container {container} asks for no GPU, and sees every card if its image sets "
            f"{variables.DEVICES}"
        )


def _offered(dump: Dump, node: str) -> set[str]:
    amounts = dump.nodes[node].status.capacity if node in dump.nodes else {}
    return {name for name, amount in amounts.items() if str(amount) != "0"}


def _key(metadata: Metadata) -> str:
    return f"{metadata.namespace}/{metadata.name}"


def over_quota(
    quotas: Iterable[ResourceQuota], dump: Dump, snapshot: Snapshot
) -> Iterator[Finding]:
    """The namespaces whose pods hold more than a quota allows, whatever they wrote to get it."""
    holdings = Holdings(snapshot.ledger)
    bound: defaultdict[str, list[Pod]] = defaultdict(list)
    for pod in dump.pods.values():
        if pod.names_gpuctl and pod.spec.node_name and not pod.terminal:
            bound[pod.namespace].append(pod)
    for quota in quotas:
        namespace = quota.metadata.namespace or "default"
        try:
            hard, used = thousandths(quota.spec.hard), thousandths(quota.status.used)
        except InputError:  # a warning of the snapshot's names it
            continue
        if hard.keys().isdisjoint((CARDS, MEMORY)):
            continue
        within = [pod for pod in bound[namespace] if pod_usage(pod).is_within(quota.scopes)]
        # The quota's own status has the pods of other device plugins.
        held = Counter({CARDS: used.get(CARDS, 0)})
        for pod in within:
            held.update(holdings.of(read_demand(pod)))
        said = {
            CARDS: f"{held[CARDS] / ONE:g} cards",
            MEMORY: f"{-(-held[MEMORY] // (quantity.MIB * ONE))} MiB of GPU memory",
        }
        for name in (name for name in said if within and name in hard and held[name] > hard[name]):
            message = (
                f"{namespace} holds {said[name]}, over the {name}={quota.spec.hard[name]} "
                f"of its ResourceQuota {quota.metadata.name}"
            )
            yield Finding("", "quota", tuple(sorted(pod.key for pod in within)), message)
