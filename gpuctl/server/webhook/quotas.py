"""Upholding ResourceQuotas on what GPU pods hold, which Kubernetes cannot count.

`scheduling/rules/holdings.py` says what a pod counts for. A quota's use is the sum of:

- its own `status.used`, for pods of other device plugins;
- gpuctl's pods that have not finished, from a watch;
- reservations, for pods that were admitted and that this replica's watch has not shown yet.

A namespace's reservations are in one Lease, which the replicas update by compare-and-swap, as API
servers do a quota's status. A pod has no UID yet, so a ticket in an annotation ties it to its
reservation. A reservation is removed only by age, because another replica may still need it.
"""

import asyncio
import copy
import secrets
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from datetime import datetime

import msgspec
from msgspec import Struct

from gpuctl.errors import InputError
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client, tolerate
from gpuctl.kube.decoding import decode
from gpuctl.kube.watch import Watch
from gpuctl.objects import names
from gpuctl.objects.admission import ResourceQuota
from gpuctl.objects.installation import QUOTA_TICKET
from gpuctl.objects.meta import Json, Object, typed
from gpuctl.objects.pods import Pod
from gpuctl.scheduling.rules.amounts import Amounts, shown, thousandths
from gpuctl.scheduling.rules.holdings import CARDS, MEMORY, Demand, Holdings, read_demand
from gpuctl.scheduling.rules.quotas import Usage, pod_usage

_RESERVATIONS = f"{names.PREFIX}reserved"
_RESERVED_S = 40  # the API server gives up on a creation after 34 s
_STALE_S = 10.0
_OVERDUE_S = 30  # Kubernetes waits the pod's grace period a second time; this is the default one
# As in https://github.com/kubernetes/apiserver/blob/v0.34.1/pkg/storage/names/generate.go
_NAME_LETTERS, _LONGEST_STEM, _SUFFIX_LENGTH = "bcdfghjklmnpqrstvwxz2456789", 58, 5


class _Reservation(Struct, array_like=True):
    ticket: str
    name: str
    until: float
    """In seconds since the epoch."""
    quotas: list[str]
    amounts: Amounts


class _Counted(Struct):
    """What is kept of a GPU pod that has not finished, or is being created."""

    name: str
    ticket: str
    deletion_timestamp: str | None
    demand: Demand
    usage: Usage
    """It says which quotas' scopes the pod is in."""

    @classmethod
    def of(cls, pod: Pod) -> "_Counted":
        name, deleted = pod.metadata.name, pod.metadata.deletion_timestamp
        ticket = pod.metadata.annotations.get(QUOTA_TICKET, "")
        return cls(name, ticket, deleted, read_demand(pod), pod_usage(pod))


class _Waiting(Struct):
    pod: _Counted
    dry_run: bool
    verdict: asyncio.Future[str]
    """The pod's ticket."""


class Quotas:
    """Admits GPU pods within their namespace's quotas, for as long as `run` runs."""

    def __init__(self, client: Client, own_namespace: str, holdings: Holdings) -> None:
        self._client, self._own_namespace, self._holdings = client, own_namespace, holdings
        self._pods: dict[str, dict[str, _Counted]] = {}  # by namespace and UID
        self._namespace_of: dict[str, str] = {}
        self._gone: deque[tuple[float, str]] = deque()  # when, and the pod's ticket
        self._waiting: dict[str, list[_Waiting]] = {}
        self._busy: asyncio.Queue[str] = asyncio.Queue()
        self._watch = Watch(
            client,
            paths.pods(),
            Pod,
            changed=self._changed,
            deleted=self._deleted,
            params=paths.LIVE_PODS,
        )
        self._limited: _Limited | None = None

    async def run(self) -> None:
        """Judge pods until cancelled. Pods are watched only once one is under a quota."""
        self._limited = _Limited(self._client)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._limited.watch.run())
            namespace = await self._busy.get()
            group.create_task(self._watch.run())
            while True:
                group.create_task(self._serve(namespace))
                namespace = await self._busy.get()

    async def charge(self, namespace: str, pod: Json, *, dry_run: bool) -> None:
        """Reserve room for a pod, and mark it so. Raises `InputError` if it would pass a quota."""
        metadata = pod.setdefault("metadata", {})
        counted = None
        if self._limited and self._limited.may_have(namespace):
            counted = _Counted.of(typed(pod, Pod, "the pod"))
        if counted is None or not _binding(await self._quotas(namespace), counted, self._holdings):
            metadata.get("annotations", {}).pop(QUOTA_TICKET, None)  # a copy has one
            return
        # The webhook may be called again for this pod. Only a name shows that it is the same one.
        if not counted.name and (stem := metadata.get("generateName")):
            metadata["name"] = counted.name = self._new_name(namespace, stem)
        if namespace not in self._waiting:
            self._waiting[namespace] = []
            self._busy.put_nowait(namespace)
        verdict = asyncio.get_running_loop().create_future()
        self._waiting[namespace].append(_Waiting(counted, dry_run, verdict))
        metadata.setdefault("annotations", {})[QUOTA_TICKET] = await verdict

    async def check(self, namespace: str, pod: Json) -> None:
        """For another device plugin's pod, whose room Kubernetes itself reserves."""
        await self.charge(namespace, copy.deepcopy(pod), dry_run=True)

    def _new_name(self, namespace: str, stem: str) -> str:
        taken = {pod.name for pod in self._pods.get(namespace, {}).values()}
        while True:
            suffix = "".join(secrets.choice(_NAME_LETTERS) for _ in range(_SUFFIX_LENGTH))
            if (name := stem[:_LONGEST_STEM] + suffix) not in taken:
                return name

    def _changed(self, pod: Pod) -> None:
        if pod.names_gpuctl:
            self._pods.setdefault(pod.namespace, {})[pod.uid] = _Counted.of(pod)
            self._namespace_of[pod.uid] = pod.namespace

    def _deleted(self, uid: str) -> None:
        if (namespace := self._namespace_of.pop(uid, None)) is None:
            return
        pod = self._pods[namespace].pop(uid)
        if not self._pods[namespace]:
            del self._pods[namespace]
        now = time.time()
        while self._gone and now - self._gone[0][0] > 2 * _RESERVED_S:
            self._gone.popleft()
        self._gone.append((now, pod.ticket))

    async def _quotas(self, namespace: str) -> list[ResourceQuota]:
        collection = paths.path("/api/v1", "resourcequotas", namespace)
        return await self._client.items(collection, ResourceQuota)

    async def _serve(self, namespace: str) -> None:
        """Pods that arrive during one write share the next, so a burst costs few."""
        while batch := self._waiting[namespace]:
            self._waiting[namespace] = []
            verdicts: list[Exception | str]
            try:
                verdicts = await self._reserve(namespace, batch)
            except Exception as error:  # raised again in each review that waits
                verdicts = [error] * len(batch)
            for each, verdict in zip(batch, verdicts, strict=True):
                if each.verdict.done():
                    continue
                if isinstance(verdict, Exception):
                    each.verdict.set_exception(verdict)
                else:
                    each.verdict.set_result(verdict)
        del self._waiting[namespace]

    async def _reserve(self, namespace: str, batch: list[_Waiting]) -> list[Exception | str]:
        """For each pod, its refusal or its ticket."""
        async with asyncio.timeout(_STALE_S):
            await self._watch.synced.wait()
        quotas = await self._quotas(namespace)
        path = paths.leases(self._own_namespace, f"quota.{namespace}")
        while True:
            lease = await self._client.find(path, Object)
            if self._watch.broken_s() > _STALE_S:
                raise ApiError(0, "the watch of pods is broken")
            kept = _unexpired(lease)
            pods, gone = self._pods.get(namespace, {}), (ticket for _, ticket in self._gone)
            use = _Use(self._holdings, pods.values(), kept, gone)
            verdicts: list[Exception | str] = []
            for each in batch:
                binding = _binding(quotas, each.pod, self._holdings)
                if use.has_reserved(binding, each.pod):
                    verdicts.append(each.pod.ticket)
                elif refusal := use.refusal(binding, each.pod):
                    verdicts.append(refusal)
                elif each.dry_run or each.verdict.done():
                    verdicts.append("dry-run")
                else:
                    verdicts.append(use.reserve(binding, each.pod))
            if not use.added:
                return verdicts
            with tolerate(409):  # the other replica was first
                await self._store(namespace, lease, kept + use.added)
                return verdicts

    async def _store(self, namespace: str, old: Object | None, held: list[_Reservation]) -> None:
        name = f"quota.{namespace}"
        uid = (await self._client.get(paths.namespaces(namespace), Object)).metadata.uid
        owner = {"apiVersion": "v1", "kind": "Namespace", "name": namespace, "uid": uid}
        metadata: Json = {
            "name": name,
            "ownerReferences": [owner],
            "annotations": {_RESERVATIONS: msgspec.json.encode(held).decode()},
        }
        if old is None:
            await self._client.post(paths.leases(self._own_namespace), {"metadata": metadata})
        else:
            metadata["resourceVersion"] = old.metadata.resource_version
            await self._client.put(paths.leases(self._own_namespace, name), {"metadata": metadata})


class _Limited:
    """The namespaces that have a quota on GPUs. It spares the pods of all others a call."""

    def __init__(self, client: Client) -> None:
        self._namespace_of: dict[str, str] = {}  # by the quota's UID
        self.watch = Watch(
            client,
            paths.path("/api/v1", "resourcequotas"),
            ResourceQuota,
            changed=self._changed,
            deleted=lambda uid: self._namespace_of.pop(uid, None),
        )

    def may_have(self, namespace: str) -> bool:
        is_current = self.watch.synced.is_set() and not self.watch.broken_s()
        return not is_current or namespace in self._namespace_of.values()

    def _changed(self, quota: ResourceQuota) -> None:
        resources = [name.removeprefix("requests.") for name in quota.spec.hard]
        if names.MEMORY in resources or any(map(names.is_foreign_gpu, resources)):
            self._namespace_of[quota.metadata.uid] = quota.metadata.namespace
        else:
            self._namespace_of.pop(quota.metadata.uid, None)


def _unexpired(lease: Object | None) -> list[_Reservation]:
    text = lease.metadata.annotations.get(_RESERVATIONS, "") if lease else ""
    try:
        return [
            each for each in decode(text.encode(), list[_Reservation]) if each.until > time.time()
        ]
    except InputError:
        return []


def _binding(quotas: list[ResourceQuota], pod: _Counted, holdings: Holdings) -> list[ResourceQuota]:
    """Those that limit something which the pod counts for."""
    asked = holdings.of(pod.demand).keys()
    return [q for q in quotas if asked & q.spec.hard.keys() and pod.usage.is_within(q.scopes)]


class _Use:
    """What a namespace's GPU pods hold, or are about to."""

    def __init__(
        self,
        holdings: Holdings,
        pods: Iterable[_Counted],
        reservations: list[_Reservation],
        gone: Iterable[str],
    ) -> None:
        self._holdings, self._pods = holdings, list(pods)
        seen = {*gone, *(pod.ticket for pod in self._pods)}
        self._unseen = [each for each in reservations if each.ticket not in seen]
        self._held: dict[tuple[str, str], dict[str, int]] = {}
        self.added: list[_Reservation] = []

    def has_reserved(self, quotas: list[ResourceQuota], pod: _Counted) -> bool:
        """Whether an earlier call of the webhook has done so for this very pod."""
        wanted = (pod.ticket, pod.name, _names(quotas), self._holdings.of(pod.demand))
        return any((r.ticket, r.name, r.quotas, r.amounts) == wanted for r in self._unseen)

    def reserve(self, quotas: list[ResourceQuota], pod: _Counted) -> str:
        """Returns the ticket."""
        ticket, until = secrets.token_hex(8), int(time.time()) + _RESERVED_S
        made = _Reservation(ticket, pod.name, until, _names(quotas), self._holdings.of(pod.demand))
        self._unseen.append(made)
        self.added.append(made)
        return ticket

    def refusal(self, quotas: list[ResourceQuota], pod: _Counted) -> InputError | None:
        """Why the pod would pass a quota, in the words of Kubernetes' own refusal."""
        for quota in quotas:
            hard, others = thousandths(quota.spec.hard), Counter(thousandths(quota.status.used))
            del others[MEMORY]  # only gpuctl's pods have it, and they are counted here
            for key, asked in self._holdings.of(pod.demand).items():
                if key not in hard:
                    continue
                held = self._held_by_name(quota, key)
                # Of the pods of one name only one can exist, so a second try costs nothing more.
                taken = defaultdict(int, held)
                for each in self._unseen:
                    if quota.metadata.name in each.quotas:
                        taken[each.name] = max(taken[each.name], each.amounts.get(key, 0))
                taken.pop(pod.name, None)
                if (used := others[key] + sum(taken.values())) + asked <= hard[key]:
                    continue
                message = (
                    f"exceeded quota: {quota.metadata.name}, requested: {key}={shown(key, asked)}, "
                    f"used: {key}={shown(key, used)}, limited: {key}={shown(key, hard[key])}; "
                    "the use includes what gpuctl's pods hold, which its status does not show"
                )
                if coming := sum(amount for name, amount in taken.items() if name not in held):
                    message += f", and {shown(key, coming)} for pods still being created"
                return InputError(message + _hint(key, asked, pod.demand))
        return None

    def _held_by_name(self, quota: ResourceQuota, key: str) -> dict[str, int]:
        if (line := (quota.metadata.name, key)) not in self._held:
            scopes = quota.scopes
            self._held[line] = {
                pod.name: self._holdings.of(pod.demand).get(key, 0)
                for pod in self._pods
                if pod.usage.is_within(scopes) and not _overdue(pod)
            }
        return self._held[line]


def _names(quotas: list[ResourceQuota]) -> list[str]:
    return [quota.metadata.name for quota in quotas]


def _hint(key: str, asked: int, demand: Demand) -> str:
    """For an amount that depends on which card the pod gets."""
    is_whole = all(ask.exclusive for ask in demand.asks)
    if asked == dict(demand.written).get(key) or (key == CARDS and is_whole):
        return ""
    return (
        ". Until it is bound, a pod counts the most that it could get; "
        f"{names.MODEL} or a nodeSelector narrows that"
    )


def _overdue(pod: _Counted) -> bool:
    """A pod stuck on a lost node stops counting, as in Kubernetes, so that it can be replaced."""
    due = pod.deletion_timestamp
    return due is not None and datetime.fromisoformat(due).timestamp() + _OVERDUE_S < time.time()
