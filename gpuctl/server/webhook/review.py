"""The AdmissionReview protocol."""

import base64
import copy
from collections.abc import Callable, Iterator

import msgspec
from aiohttp import web
from msgspec import Struct
from prometheus_client import CollectorRegistry, Counter

from gpuctl.errors import InputError
from gpuctl.hardware.models import MODELS
from gpuctl.objects import installation
from gpuctl.objects.meta import Json, typed
from gpuctl.objects.pods import Pod
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.webhook import mutation

Step = Callable[[Json], list[str]]


class _Request(Struct):
    uid: str
    object: Json


class _Review(Struct):
    request: _Request


def routes(state: ClusterState, registry: CollectorRegistry) -> list[web.RouteDef]:
    reviews = Counter("gpuctl_admissions", "Pods reviewed.", ["result"], registry=registry)

    def admit(pod: Json) -> list[str]:
        kinds = state.ledger.table().kinds.values
        profiles = [p for model in MODELS for p in model.mig_profiles]
        profiles += [p for kind in kinds if kind.mig for p in kind.mig.profiles]
        largest_first = sorted(profiles, key=lambda profile: -profile.memory_mib)
        return mutation.admit(pod, {profile.name: profile.memory_mib for profile in largest_first})

    def translate(pod: Json) -> list[str]:
        models = {kind.model for kind in state.ledger.table().kinds.values}
        return mutation.rewrite(pod, models) + admit(pod)

    def route(path: str, step: Step) -> web.RouteDef:
        async def handle(request: web.Request) -> web.Response:
            try:
                asked = msgspec.json.decode(await request.read(), type=_Review).request
            except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
                raise web.HTTPBadRequest(text=f"not an AdmissionReview: {error}\n") from error
            response = review(asked.object, step) | {"uid": asked.uid}
            reviews.labels("allowed" if response["allowed"] else "refused").inc()
            reply = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
            return web.json_response(reply | {"response": response})

        return web.post(path, handle)

    return [
        route(installation.ADMIT_PATH, admit),
        route(installation.TRANSLATE_PATH, translate),
        route(installation.HIDE_PATH, mutation.hide),
    ]


def review(pod: Json, step: Step) -> Json:
    edited = copy.deepcopy(pod)
    try:
        # Mutation comes before validation, so the API server's own checks are left to it.
        parsed = typed(pod, Pod, "the pod")
        named = parsed.spec.containers and all(each.name for _, each in parsed.containers())
        warnings = step(edited) if named else []
    except InputError as error:
        return {"allowed": False, "status": {"code": 403, "message": str(error)}}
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
