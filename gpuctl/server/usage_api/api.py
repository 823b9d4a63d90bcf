"""`kubectl get gpus` and `myqueue`: an aggregated API that serves the live ledger, read-only."""

import contextlib
import re
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus

import msgspec
from aiohttp import web

from gpuctl.kube.client import ApiError
from gpuctl.objects.gpus import API_VERSION
from gpuctl.objects.installation import USAGE_GROUP, USAGE_VERSION
from gpuctl.objects.meta import Json
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.usage_api import openapi, queue_views
from gpuctl.server.usage_api.auth import FrontProxy
from gpuctl.server.usage_api.table import table, table_of
from gpuctl.server.usage_api.watch import GpuFeed, Selector, now_version
from gpuctl.text import quoted

_LONGEST_WATCH_S = 1800
_VERSION = {"groupVersion": API_VERSION, "version": USAGE_VERSION}
_GROUP = {"name": USAGE_GROUP, "versions": [_VERSION], "preferredVersion": _VERSION}
_VIEWS = "gpuqueueviews"
_RESOURCES: list[Json] = [
    {
        "name": "gpus",
        "singularName": "gpu",
        "kind": "Gpu",
        "namespaced": False,
        "verbs": ["get", "list", "watch"],
    },
    {
        "name": _VIEWS,
        "singularName": "gpuqueueview",
        "shortNames": ["myqueue"],
        "kind": queue_views.KIND,
        "namespaced": True,
        "verbs": ["get", "list"],
    },
]
_DISCOVERY: dict[str, Json] = {
    "/apis": {"apiVersion": "v1", "kind": "APIGroupList", "groups": [_GROUP]},
    f"/apis/{USAGE_GROUP}": {"apiVersion": "v1", "kind": "APIGroup", **_GROUP},
    f"/apis/{API_VERSION}": {
        "apiVersion": "v1",
        "kind": "APIResourceList",
        "groupVersion": API_VERSION,
        "resources": _RESOURCES,
    },
    **openapi.documents(),
}
# The API server builds what kubectl knows of our resources from this form.
_AGGREGATED_TYPE = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
_AGGREGATED_VERSION = {
    "version": USAGE_VERSION,
    "resources": [
        {
            "resource": each["name"],
            "singularResource": each["singularName"],
            "shortNames": each.get("shortNames", []),
            "responseKind": {"group": USAGE_GROUP, "version": USAGE_VERSION, "kind": each["kind"]},
            "scope": "Namespaced" if each["namespaced"] else "Cluster",
            "verbs": each["verbs"],
        }
        for each in _RESOURCES
    ],
    "freshness": "Current",
}
_AGGREGATED = {
    "apiVersion": "apidiscovery.k8s.io/v2",
    "kind": "APIGroupDiscoveryList",
    "items": [{"metadata": {"name": USAGE_GROUP}, "versions": [_AGGREGATED_VERSION]}],
}
_FIELDS = {"metadata.name": ("metadata", "name"), "spec.nodeName": ("spec", "nodeName")}

Handler = Callable[[web.Request, Json], Awaitable[web.StreamResponse]]


class UsageApi:
    """Answers the calls that the API server passes on, for callers whom it authorises."""

    def __init__(self, state: ClusterState, proxy: FrontProxy) -> None:
        self._state, self._proxy, self._feed = state, proxy, GpuFeed(state)
        self._views = queue_views.QueueViews(state)

    def routes(self) -> list[web.RouteDef]:
        gpus = f"/apis/{API_VERSION}/gpus"
        handlers: dict[str, Handler] = dict.fromkeys(_DISCOVERY, self._discover)
        handlers |= {gpus: self._gpus, gpus + "/{name}": self._gpus}
        views = f"/apis/{API_VERSION}/namespaces/{{namespace}}/{_VIEWS}"
        for path in (f"/apis/{API_VERSION}/{_VIEWS}", views, views + "/{name}"):
            handlers[path] = self._queue_views
        return [self._route(path, handler) for path, handler in handlers.items()]

    def _route(self, path: str, handler: Handler) -> web.RouteDef:
        async def handle(request: web.Request) -> web.StreamResponse:
            try:
                caller = self._proxy.caller(request)
                if caller is None:
                    raise ApiError(401, "only the API server may call this port; use kubectl")
                return await handler(request, caller)
            except ApiError as error:
                reason = HTTPStatus(error.status).phrase.replace(" ", "")
                status = {"apiVersion": "v1", "kind": "Status", "status": "Failure"}
                reply = _json(
                    status | {"code": error.status, "reason": reason, "message": str(error)}
                )
                reply.set_status(error.status)
                if error.status == 401:  # it may date from before the CA was known
                    reply.force_close()
                return reply

        return web.get(path, handle)

    async def _require(self, caller: Json, attributes: Json, what: str) -> None:
        try:
            allowed = await self._proxy.allows(caller, attributes)
        except ApiError as error:
            raise ApiError(503, f"cannot check the caller's rights: {error}") from error
        if not allowed:
            raise ApiError(403, f"{caller['user']} may not {what}; bind the role gpuctl-viewer")

    async def _discover(self, request: web.Request, caller: Json) -> web.Response:
        attributes = {"nonResourceAttributes": {"path": request.path, "verb": "get"}}
        await self._require(caller, attributes, f"get {request.path}")
        if request.path == "/apis" and _AGGREGATED_TYPE in request.headers.get("Accept", ""):
            body = msgspec.json.encode(_AGGREGATED)
            return web.Response(body=body, headers={"Content-Type": _AGGREGATED_TYPE})
        return _json(_DISCOVERY[request.path])

    async def _gpus(self, request: web.Request, caller: Json) -> web.StreamResponse:
        name = request.match_info.get("name", "")
        watching = not name and request.query.get("watch") in ("true", "1")
        verb = "get" if name else "watch" if watching else "list"
        about = {"group": USAGE_GROUP, "version": USAGE_VERSION, "resource": "gpus", "name": name}
        await self._require(caller, {"resourceAttributes": about | {"verb": verb}}, f"{verb} gpus")
        if not self._state.synced:
            raise ApiError(503, "gpuctl is still reading the cluster")
        as_table = "as=Table" in request.headers.get("Accept", "")
        selector = _selector(request, name)
        if watching:
            return await self._watch(request, selector, as_table)
        version, gpus = str(now_version()), await self._feed.items(selector)
        if name and not gpus:
            raise ApiError(404, f'gpus.{USAGE_GROUP} "{name}" not found')
        if as_table or name:
            return _json(table(gpus, version) if as_table else gpus[0])
        head = {"apiVersion": API_VERSION, "kind": "GpuList"}
        return _json(head | {"metadata": {"resourceVersion": version}, "items": gpus})

    async def _queue_views(self, request: web.Request, caller: Json) -> web.Response:
        name, namespace = (request.match_info.get(key, "") for key in ("name", "namespace"))
        if request.query.get("watch") in ("true", "1"):
            raise ApiError(405, f"{_VIEWS} cannot be watched; list them again")
        verb = "get" if name else "list"
        about = {"group": USAGE_GROUP, "version": USAGE_VERSION, "resource": _VIEWS, "verb": verb}
        about |= {"namespace": namespace, "name": name}
        await self._require(caller, {"resourceAttributes": about}, f"{verb} {_VIEWS}")
        if not self._state.synced:
            raise ApiError(503, "gpuctl is still reading the cluster")
        views = list(filter(_selector(request, name), self._views.items(namespace)))
        if name and not views:
            raise ApiError(404, f'{_VIEWS}.{USAGE_GROUP} "{name}" not found')
        if "as=Table" in request.headers.get("Accept", ""):
            return _json(table_of(views, "", queue_views.COLUMNS, queue_views.cells))
        head = {"apiVersion": API_VERSION, "kind": f"{queue_views.KIND}List", "metadata": {}}
        return _json(views[0] if name else head | {"items": views})

    async def _watch(
        self, request: web.Request, selector: Selector, as_table: bool
    ) -> web.StreamResponse:
        since, limit_s = (_number(request, key) for key in ("resourceVersion", "timeoutSeconds"))
        deadline = time.monotonic() + min(limit_s or _LONGEST_WATCH_S, _LONGEST_WATCH_S)
        initial = request.query.get("sendInitialEvents")
        if initial is not None:  # a version then only says how fresh the state must be
            since = 0 if initial == "true" else since or now_version()
        events = self._feed.events(selector, since, mark_end=initial == "true")
        stream = web.StreamResponse(headers={"Content-Type": "application/json"})
        await stream.prepare(request)
        with contextlib.suppress(ConnectionError):
            async with contextlib.aclosing(events):
                async for event in events:
                    if event is not None:
                        kind, gpu = event
                        shown = gpu
                        if as_table and kind != "BOOKMARK":
                            shown = table([gpu], gpu["metadata"]["resourceVersion"])
                        await stream.write(
                            msgspec.json.encode({"type": kind, "object": shown}) + b"\n"
                        )
                    elif time.monotonic() > deadline or request.transport is None:
                        break
        return stream


def _json(body: Json) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), content_type="application/json")


def _number(request: web.Request, key: str) -> int:
    text = request.query.get(key) or "0"
    if not re.fullmatch(r"[0-9]{1,19}", text):
        raise ApiError(400, f"{key} is {quoted(text)}; write a number")
    return int(text)


def _selector(request: web.Request, name: str) -> Selector:
    """The call's name and selectors as one test of a card. It knows only `=` and `!=`."""
    rules: list[tuple[tuple[str, ...], bool, str]] = (
        [(_FIELDS["metadata.name"], True, name)] if name else []
    )
    for key in ("fieldSelector", "labelSelector"):
        for term in filter(None, request.query.get(key, "").split(",")):
            parts = re.fullmatch(r"([^=!]+)(!=|==?)(.*)", term)
            if parts is None or (key == "fieldSelector" and parts[1] not in _FIELDS):
                raise ApiError(
                    400,
                    f"{key} {quoted(term)} is not supported; "
                    f"use = with a label, {' or '.join(_FIELDS)}",
                )
            path = _FIELDS[parts[1]] if key == "fieldSelector" else ("metadata", "labels", parts[1])
            rules.append((path, parts[2] != "!=", parts[3]))

    def value_at(gpu: Json, path: tuple[str, ...]) -> object:
        return gpu.get(path[0]) if len(path) == 1 else value_at(gpu[path[0]], path[1:])

    return lambda gpu: all((value_at(gpu, path) == value) == equal for path, equal, value in rules)
