"""Keeping a quota such as `requests.nvidia.com/gpu` binding on pods that no longer name it.

Kubernetes checks quotas after the webhook has translated a pod, so it counts nothing. Here a
translated pod carries what it first asked for, and a quota's use is the sum of:

- its own `status.used`, for pods that were not translated;
- the translated pods that have not finished, from a watch;
- reservations, for pods that were admitted and that this replica's watch has not shown yet.

A namespace's reservations are in one Lease, which the replicas update by compare-and-swap, as API
servers do a quota's status. A pod has no UID yet, so a ticket in its label ties it to its
reservation. A reservation is removed only by age, because another replica may still need it.
"""

import asyncio
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from datetime import datetime

import msgspec
from msgspec import Struct

from gpuctl.core.model.booking import peak
from gpuctl.errors import InputError
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client, tolerate
from gpuctl.kube.decoding import decode
from gpuctl.kube.watch import Watch
from gpuctl.objects import names, quantity
from gpuctl.objects.admission import ResourceQuota
from gpuctl.objects.installation import TRANSLATED_FROM, TRANSLATED_LABEL
from gpuctl.objects.meta import Json, Metadata, Object
from gpuctl.objects.pods import Pod
from gpuctl.scheduling.rules.quotas import Usage, pod_usage

_RESERVATIONS = f"{names.PREFIX}reservations"
_RESERVED_S = 40  # the API server gives up on a creation after 34 s
_STALE_S = 10.0
_OVERDUE_S = 30  # Kubernetes waits the pod's grace period a second time; this is the default one
_REQUESTS = "requests."  # the one form in which a quota can limit an extended resource

Amounts = dict[str, int]


class _Reservation(Struct, array_like=True):
    ticket: str
    name: str
    """The pod's, or its ticket if the name is still to be generated."""
    until: float
    """In seconds since the epoch."""
    quotas: list[str]
    amounts: Amounts


class _Counted(Struct):
    """What is kept of a translated pod that has not finished."""

    metadata: Metadata
    amounts: Amounts
    usage: Usage
    """It says which quotas' scopes the pod is in."""


class _Waiting(Struct):
    pod: Pod
    dry_run: bool
    verdict: asyncio.Future[None]


def mark(pod: Json, written: Pod) -> bool:
    """Note on a translated pod what it asked for as `written`. False if no quota could count it."""
    asked = [(role, c.resources.limits | c.resources.requests) for role, c in written.containers()]
    amounts = {
        name: peak([(role, quantity.rounded_up(each.get(name, 0))) for role, each in asked])
        for name in sorted({n for _, each in asked for n in each if names.is_foreign_gpu(n)})
    }
    if not (amounts := {name: amount for name, amount in amounts.items() if amount}):
        return False
    metadata = pod.setdefault("metadata", {})
    metadata.setdefault("labels", {})[TRANSLATED_LABEL] = secrets.token_hex(8)
    metadata.setdefault("annotations", {})[TRANSLATED_FROM] = msgspec.json.encode(amounts).decode()
    return True


def _amounts(pod: Pod) -> Amounts:
    """A pod can be created with a forged note, which must not give its namespace credit."""
    try:
        noted = decode(pod.metadata.annotations.get(TRANSLATED_FROM, "").encode(), Amounts)
    except InputError:
        return {}
    return {name: amount for name, amount in noted.items() if amount > 0}


def _ticket(pod: Pod | _Counted) -> str:
    return pod.metadata.labels.get(TRANSLATED_LABEL, "")


class Quotas:
    """Admits translated pods within their namespace's quotas. `run` it beside `charge`."""

    def __init__(self, client: Client, own_namespace: str) -> None:
        self._client, self._own_namespace = client, own_namespace
        self._pods: dict[str, dict[str, _Counted]] = {}  # by namespace and UID
        self._namespace_of: dict[str, str] = {}
        self._gone: deque[tuple[float, str]] = deque()  # when, and the pod's ticket
        self._waiting: dict[str, list[_Waiting]] = {}
        self._busy: asyncio.Queue[Metadata] = asyncio.Queue()
        self._watch = Watch(
            client,
            paths.pods(),
            Pod,
            changed=self._changed,
            deleted=self._deleted,
            params=paths.LIVE_PODS | {"labelSelector": TRANSLATED_LABEL},
        )

    async def run(self) -> None:
        """Judge pods until cancelled. The watch starts only once some pod is under a quota."""
        namespace = await self._busy.get()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._watch.run())
            while True:
                group.create_task(self._serve(namespace))
                namespace = await self._busy.get()

    async def charge(self, namespace: Metadata, pod: Pod, *, dry_run: bool) -> None:
        """Reserve room for a marked pod. Raises `InputError` if it would pass a quota."""
        if not _binding(await self._quotas(namespace), pod):
            return
        if namespace.name not in self._waiting:
            self._waiting[namespace.name] = []
            self._busy.put_nowait(namespace)
        verdict = asyncio.get_running_loop().create_future()
        self._waiting[namespace.name].append(_Waiting(pod, dry_run, verdict))
        await verdict

    def _changed(self, pod: Pod) -> None:
        self._namespace_of[pod.uid] = pod.namespace
        counted = _Counted(pod.metadata, _amounts(pod), pod_usage(pod))
        self._pods.setdefault(pod.namespace, {})[pod.uid] = counted

    def _deleted(self, uid: str) -> None:
        if (namespace := self._namespace_of.pop(uid, None)) is None:
            return
        pod = self._pods[namespace].pop(uid)
        if not self._pods[namespace]:
            del self._pods[namespace]
        now = time.time()
        while self._gone and now - self._gone[0][0] > 2 * _RESERVED_S:
            self._gone.popleft()
        self._gone.append((now, _ticket(pod)))

    async def _quotas(self, namespace: Metadata) -> list[ResourceQuota]:
        collection = paths.path("/api/v1", "resourcequotas", namespace.name)
        return await self._client.items(collection, ResourceQuota)

    async def _serve(self, namespace: Metadata) -> None:
        """Pods that arrive during one write share the next, so a burst costs few."""
        while batch := self._waiting[namespace.name]:
            self._waiting[namespace.name] = []
            errors: list[Exception | None]
            try:
                errors = await self._reserve(namespace, batch)
            except Exception as error:  # raised again in each review that waits
                errors = [error] * len(batch)
            for each, problem in zip(batch, errors, strict=True):
                if not each.verdict.done():
                    each.verdict.set_exception(problem) if problem else each.verdict.set_result(
                        None
                    )
        del self._waiting[namespace.name]

    async def _reserve(self, namespace: Metadata, batch: list[_Waiting]) -> list[Exception | None]:
        """For each pod, its refusal or None."""
        async with asyncio.timeout(_STALE_S):
            await self._watch.synced.wait()
        quotas = await self._quotas(namespace)
        name = f"quota.{namespace.name}"
        while True:
            lease = await self._client.find(paths.leases(self._own_namespace, name), Object)
            if self._watch.broken_s() > _STALE_S:
                raise ApiError(0, "the watch of translated pods is broken")
            kept = _unexpired(lease)
            pods, gone = self._pods.get(namespace.name, {}), (ticket for _, ticket in self._gone)
            use, added = _Use(pods.values(), kept, gone), []
            refusals: list[Exception | None] = []
            for each in batch:
                binding = _binding(quotas, each.pod)
                refusals.append(refusal := use.refusal(binding, each.pod))
                if not (refusal or each.dry_run or each.verdict.done()):
                    added.append(use.reserve(binding, each.pod))
            if not added:
                return refusals
            with tolerate(409):  # the other replica was first
                await self._store(namespace, name, lease, kept + added)
                return refusals

    async def _store(
        self, namespace: Metadata, name: str, old: Object | None, reservations: list[_Reservation]
    ) -> None:
        owner = {"apiVersion": "v1", "kind": "Namespace", "name": namespace.name}
        metadata: Json = {
            "name": name,
            "ownerReferences": [owner | {"uid": namespace.uid}],
            "annotations": {_RESERVATIONS: msgspec.json.encode(reservations).decode()},
        }
        if old is None:
            await self._client.post(paths.leases(self._own_namespace), {"metadata": metadata})
        else:
            metadata["resourceVersion"] = old.metadata.resource_version
            await self._client.put(paths.leases(self._own_namespace, name), {"metadata": metadata})


def _unexpired(lease: Object | None) -> list[_Reservation]:
    text = lease.metadata.annotations.get(_RESERVATIONS, "") if lease else ""
    try:
        return [
            each for each in decode(text.encode(), list[_Reservation]) if each.until > time.time()
        ]
    except InputError:
        return []


def _binding(quotas: list[ResourceQuota], pod: Pod) -> list[ResourceQuota]:
    """Those that limit something which the pod asked for."""
    asked = {_REQUESTS + name for name in _amounts(pod)}
    limiting = [each for each in quotas if asked & each.spec.hard.keys()]
    return [each for each in limiting if pod_usage(pod).is_within(each.scopes)]


class _Use:
    """What a namespace's translated pods hold, or are about to."""

    def __init__(
        self,
        pods: Iterable[_Counted],
        reservations: list[_Reservation],
        gone: Iterable[str],
    ) -> None:
        self._pods = list(pods)
        seen = {*gone, *(_ticket(pod) for pod in self._pods)}
        self._unseen = [each for each in reservations if each.ticket not in seen]
        self._held: dict[tuple[str, str], dict[str, int]] = {}

    def reserve(self, quotas: list[ResourceQuota], pod: Pod) -> _Reservation:
        limited = [quota.metadata.name for quota in quotas]
        name, until = pod.metadata.name or _ticket(pod), int(time.time()) + _RESERVED_S
        self._unseen.append(_Reservation(_ticket(pod), name, until, limited, _amounts(pod)))
        return self._unseen[-1]

    def refusal(self, quotas: list[ResourceQuota], pod: Pod) -> InputError | None:
        """Why the pod would pass a quota, in the words of Kubernetes' own refusal."""
        for quota in quotas:
            for resource, asked in _amounts(pod).items():
                if (key := _REQUESTS + resource) not in quota.spec.hard:
                    continue
                held = self._held_by_name(quota, resource)
                # Of the pods of one name only one can exist, so a second try costs nothing more.
                taken = defaultdict(int, held)
                for each in self._unseen:
                    if quota.metadata.name in each.quotas:
                        taken[each.name] = max(taken[each.name], each.amounts.get(resource, 0))
                taken.pop(pod.metadata.name, None)
                used = quantity.rounded_up(quota.status.used.get(key, 0)) + sum(taken.values())
                if used + asked > (limit := quantity.rounded_up(quota.spec.hard[key])):
                    coming = sum(amount for name, amount in taken.items() if name not in held)
                    return InputError(
                        f"exceeded quota: {quota.metadata.name}, requested: {key}={asked}, "
                        f"used: {key}={used}, limited: {key}={limit}; the use includes translated "
                        "pods, which the quota's status does not show"
                        + (f", and {coming} for pods still being created" if coming else "")
                    )
        return None

    def _held_by_name(self, quota: ResourceQuota, resource: str) -> dict[str, int]:
        if (key := (quota.metadata.name, resource)) not in self._held:
            self._held[key] = {
                pod.metadata.name: pod.amounts.get(resource, 0)
                for pod in self._pods
                if pod.usage.is_within(quota.scopes) and not _overdue(pod)
            }
        return self._held[key]


def _overdue(pod: _Counted) -> bool:
    """A pod stuck on a lost node stops counting, as in Kubernetes, so that it can be replaced."""
    due = pod.metadata.deletion_timestamp
    return due is not None and datetime.fromisoformat(due).timestamp() + _OVERDUE_S < time.time()
