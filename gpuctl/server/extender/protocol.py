"""kube-scheduler's extender protocol. It drops the body of any status but 200.

The types are in https://github.com/kubernetes/kube-scheduler/blob/v0.34.1/extender/v1/types.go
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
from aiohttp import web
from msgspec import Struct, field

from gpuctl.errors import InputError, RunError
from gpuctl.kube.decoding import decode
from gpuctl.objects.meta import Object
from gpuctl.objects.pods import Pod
from gpuctl.server.metrics import Metrics
from gpuctl.server.scheduler import Scheduler

log = logging.getLogger(__name__)
T = TypeVar("T")

_TAKEOVER_S = 2.0  # a scheduler that has just won the Lease calls before its extender knows


class _NodeList(Struct):
    items: list[msgspec.Raw] | None = None


class _Args(Struct, rename="pascal"):
    pod: Pod
    nodes: _NodeList | None = None
    node_names: list[str] | None = None

    def whole_nodes(self) -> dict[str, msgspec.Raw]:
        items = (self.nodes.items if self.nodes else None) or ()
        return {decode(raw, Object).metadata.name: raw for raw in items}


class _BindArgs(Struct, rename="pascal"):
    pod_name: str
    pod_namespace: str
    node: str
    pod_uid: str = field(default="", name="PodUID")


class _Victim(Object):
    """Either a whole pod or only its UID."""

    uid: str = field(default="", name="UID")


class _Victims(Struct, rename="pascal"):
    pods: list[_Victim] | None = None


class _PreemptArgs(Struct, rename="pascal"):
    pod: Pod
    node_name_to_victims: dict[str, _Victims | None] | None = None
    node_name_to_meta_victims: dict[str, _Victims | None] | None = None


class Extender:
    """The HTTP routes of the four verbs.

    `until_active` waits for this replica's term to begin, and `until_resumed` for its pod watch.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        metrics: Metrics,
        until_active: Callable[[], Awaitable[None]],
        until_resumed: Callable[[], Awaitable[None]],
    ) -> None:
        self._scheduler, self._metrics = scheduler, metrics
        self._until_active, self._until_resumed = until_active, until_resumed

    def routes(self) -> list[web.RouteDef]:
        return [
            self._route("filter", _Args, self._filter),
            self._route("prioritize", _Args, self._prioritize),
            self._route("bind", _BindArgs, self._bind),
            self._route("preempt", _PreemptArgs, self._preempt),
        ]

    def _route(
        self, verb: str, kind: type[T], answer: Callable[[T], Awaitable[object]]
    ) -> web.RouteDef:
        seconds = self._metrics.call_seconds.labels(verb)

        async def handle(request: web.Request) -> web.Response:
            body = await request.read()
            began, status = time.perf_counter(), 200
            try:
                reply = await answer(decode(body, kind))
            except InputError as error:
                log.warning("unreadable call verb=%s error=%s", verb, error)
                reply = {"Error": f"the {verb} call is unreadable: {error}"}
                status = 200 if verb in ("filter", "bind") else 400  # the others have no such key
            encoded = msgspec.json.encode(reply)
            seconds.observe(time.perf_counter() - began)
            return web.Response(body=encoded, status=status, content_type="application/json")

        return web.post(f"/scheduler/{verb}", handle)

    async def _require_active(self) -> None:
        await self._until_resumed()
        if self._scheduler.executor.problem():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._until_active(), _TAKEOVER_S)
            self._scheduler.executor.require_leader()

    async def _filter(self, args: _Args) -> object:
        whole = args.whole_nodes() if args.node_names is None else None
        try:
            await self._require_active()
            verdict = self._scheduler.filter.filter(args.pod, args.node_names or list(whole or ()))
        except RunError as error:
            self._metrics.filters.labels("error").inc()
            return {"Error": str(error)}
        self._metrics.filters.labels(verdict.outcome).inc()
        return {
            "Nodes": None if whole is None else {"items": [whole[n] for n in verdict.nodes]},
            "NodeNames": verdict.nodes,
            "FailedNodes": verdict.failed,
            "FailedAndUnresolvableNodes": verdict.unresolvable,
            "Error": "",
        }

    async def _prioritize(self, args: _Args) -> object:
        scores = self._scheduler.filter.prioritize(
            args.pod, args.node_names or list(args.whole_nodes())
        )
        return [{"Host": host, "Score": score} for host, score in scores.items()]

    async def _bind(self, args: _BindArgs) -> object:
        try:
            await self._require_active()
            # A caller that hangs up must not interrupt the write, or its outcome would be lost.
            await asyncio.shield(
                self._scheduler.binder.bind(
                    args.pod_namespace, args.pod_name, args.pod_uid, args.node
                )
            )
        except (InputError, RunError) as error:
            log.info("bind refused pod=%s/%s error=%s", args.pod_namespace, args.pod_name, error)
            self._metrics.binds.labels("refused").inc()
            return {"Error": str(error)}
        self._metrics.binds.labels("bound").inc()
        return {"Error": ""}

    async def _preempt(self, args: _PreemptArgs) -> object:
        offered = args.node_name_to_meta_victims or args.node_name_to_victims or {}
        proposals = {
            node: [pod.uid or pod.metadata.uid for pod in (victims and victims.pods) or ()]
            for node, victims in offered.items()
        }
        preempt = self._scheduler.preempt
        kept = {} if self._scheduler.executor.problem() else preempt.revise(args.pod, proposals)
        return {
            "NodeNameToMetaVictims": {
                node: {
                    "Pods": [{"UID": uid} for uid in uids],
                    "NumPDBViolations": preempt.violations(uids),
                }
                for node, uids in kept.items()
            }
        }
