"""`gpuctl explain` for a workload whose pods the API server refuses, so that none exists."""

from gpuctl.inputs.model import BOUND, INVALID, PENDING, PLACED
from gpuctl.kube import paths
from gpuctl.kube.client import Client, tolerate
from gpuctl.objects.meta import Json
from gpuctl.report.document import VERSION

_NOT_CREATED = "not-created"


async def explain_uncreated(client: Client, name: str, namespace: str | None) -> Json | None:
    """The answer for ``[NAMESPACE/][KIND/]NAME``, if its controller says why it has no pods."""
    *qualifiers, last = name.split("/")
    for scope in dict.fromkeys((namespace,) if namespace else (*qualifiers[:1], None)):
        with tolerate(400, 403, 404):
            if found := await _of_deployment(client, last, scope):
                return found
        with tolerate(400, 403, 404):
            if found := await _of_event(client, last, scope):
                return found
    return None


async def _of_deployment(client: Client, name: str, namespace: str | None) -> Json | None:
    """Its events are on a ReplicaSet of another name, but it copies that one's condition."""
    path = paths.path("/apis/apps/v1", "deployments", namespace)
    for each in await client.items(path, Json, {"fieldSelector": f"metadata.name={name}"}):
        for condition in each.get("status", {}).get("conditions") or ():
            if (condition.get("type"), condition.get("status")) == ("ReplicaFailure", "True"):
                return _answer(each["metadata"] | {"kind": "Deployment"}, condition)
    return None


async def _of_event(client: Client, name: str, namespace: str | None) -> Json | None:
    path = paths.path("/api/v1", "events", namespace)
    selector = {"fieldSelector": f"involvedObject.name={name},reason=FailedCreate"}
    events = await client.items(path, Json, selector)
    last = max(events, key=lambda each: each.get("lastTimestamp") or "", default=None)
    return last and _answer(last["involvedObject"], last)


def _answer(workload: Json, said: Json) -> Json:
    return {
        "version": VERSION,
        "namespace": workload["namespace"],
        "name": workload["name"],
        "kind": workload["kind"],
        "state": INVALID,
        "code": _NOT_CREATED,
        "reason": f"none could be created: {said.get('message', '')}",
        "members": dict.fromkeys((BOUND, PLACED, PENDING, INVALID), 0),
        "nodes": [],
        "warnings": [],
    }
