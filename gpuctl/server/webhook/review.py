"""The AdmissionReview protocol: a pod comes in, and a JSON Patch or a refusal goes out.

See https://kubernetes.io/docs/reference/access-authn-authz/extensible-admission-controllers/.
"""

import base64
import copy
from collections.abc import Awaitable, Callable, Iterator
from typing import cast

import msgspec
from aiohttp import web
from msgspec import Struct, field
from prometheus_client import CollectorRegistry, Counter

from gpuctl.errors import InputError, RunError
from gpuctl.kube.decoding import decode, shallow
from gpuctl.objects.meta import Json, Wire, typed, without_nulls
from gpuctl.objects.pods import Pod


class Admission(Struct, rename="camel"):
    """A new pod, or new ephemeral containers in one. A step edits `object` in place."""

    uid: str
    object: Json
    old_object: Json | None = None
    namespace: str = ""
    dry_run: bool = False


Step = Callable[[Admission], Awaitable[list[str]]]
"""Returns warnings for the pod's author. Raises `InputError` to refuse the pod, and `RunError`
if it cannot be judged now."""


class _Review(Struct):
    request: Admission


# What the steps read of a pod beyond `Pod`, so that they need not check types themselves.
class _Variable(Wire):
    name: str
    value: str = ""


class _Source(Wire):
    prefix: str = ""


class _Container(Wire):
    env: tuple[_Variable, ...] = ()
    env_from: tuple[_Source, ...] = ()


class _Spec(Wire):
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()


class _Edited(Wire):
    spec: _Spec = field(default_factory=_Spec)


def routes(steps: dict[str, Step], registry: CollectorRegistry) -> list[web.RouteDef]:
    """One route for each path of `steps`."""
    reviews = Counter("gpuctl_admissions", "Pods reviewed.", ["result"], registry=registry)

    def route(path: str, step: Step) -> web.RouteDef:
        async def handle(request: web.Request) -> web.Response:
            try:
                asked = read_review(await request.read())
            except InputError as error:
                raise web.HTTPBadRequest(text=f"not an AdmissionReview: {error}\n") from error
            response = await review(asked, step) | {"uid": asked.uid}
            reviews.labels("allowed" if response["allowed"] else "refused").inc()
            reply = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
            return web.json_response(reply | {"response": response})

        return web.post(path, handle)

    return [route(path, step) for path, step in steps.items()]


def read_review(body: bytes) -> Admission:
    """Always shallow: copying a pod recurses, and gives up sooner than decoding does."""
    return decode(shallow(body), _Review).request


async def review(asked: Admission, step: Step) -> Json:
    """The `response` of the review, without its UID."""
    pod = cast(Json, without_nulls(asked.object))
    edited = copy.deepcopy(pod)
    try:
        # Mutation comes before validation, so the API server's own checks are left to it.
        parsed = typed(pod, Pod, "the pod")
        typed(pod, _Edited, "the pod")
        named = parsed.spec.containers and all(each.name for _, each in parsed.containers())
        warnings = await step(msgspec.structs.replace(asked, object=edited)) if named else []
    except (InputError, RunError) as error:
        code = 403 if isinstance(error, InputError) else 503
        return {"allowed": False, "status": {"code": code, "message": str(error)}}
    response: Json = {"allowed": True, "warnings": warnings}
    if patch := list(_differences(pod, edited, "")):
        encoded = base64.b64encode(msgspec.json.encode(patch)).decode()
        response |= {"patchType": "JSONPatch", "patch": encoded}
    return response


def _differences(old: Json, new: Json, pointer: str) -> Iterator[Json]:
    for key in sorted(old.keys() | new.keys()):
        path = f"{pointer}/{key.replace('~', '~0').replace('/', '~1')}"
        if key not in new:
            yield {"op": "remove", "path": path}
        elif isinstance(old.get(key), dict) and isinstance(new[key], dict):
            yield from _differences(old[key], new[key], path)
        elif (old.get(key) or None) != (new[key] or None):
            yield {"op": "add", "path": path, "value": new[key]}
