"""The usage API's OpenAPI documents, which `kubectl explain gpus` reads through the API server.

The API server asks each aggregated API for both versions, and logs an error each time it gets none.
See https://kubernetes.io/docs/concepts/overview/kubernetes-api/#openapi-interface-definition.
"""

import hashlib

import msgspec

from gpuctl.objects.gpus import API_VERSION
from gpuctl.objects.installation import USAGE_GROUP, USAGE_VERSION
from gpuctl.objects.meta import Json

_KIND = "x-kubernetes-group-version-kind"
_PREFIX = f"io.gpuctl.usage.{USAGE_VERSION}."
_INFO = {"title": "gpuctl usage", "version": USAGE_VERSION}


def _field(kind: str, description: str, **more: object) -> Json:
    return {"type": kind, "description": description, **more}


def _object(description: str, **properties: Json) -> Json:
    return _field("object", description, properties=properties)


def _kind(name: str) -> Json:
    return {"group": USAGE_GROUP, "version": USAGE_VERSION, "kind": name}


_HEAD = {
    "apiVersion": _field("string", API_VERSION),
    "kind": _field("string", "The kind of this object."),
    "metadata": _field("object", "Standard metadata."),
}
GPU = _object(
    "One card, as the ledger of `gpuctl serve` has it. Read-only.",
    **_HEAD,
    spec=_object(
        "Which card it is.",
        nodeName=_field("string", "The node that has the card."),
        index=_field("integer", "The card's number on its node."),
        uuid=_field("string", "The card's UUID."),
        model=_field("string", "The card's name, as the driver gives it."),
    ),
    status=_object(
        "Its health, and what is booked on it.",
        health=_field("string", "Healthy, Unhealthy, Cordoned, NotReady or, when deleted, Gone."),
        fault=_field("string", "Why it is out of service."),
        enforcement=_field("string", "What holds a pod to its memory on this card."),
        memoryMiB=_field("integer", "Usable memory, after the driver's reserve."),
        bookedMemoryMiB=_field("integer", "Memory that pods have booked."),
        bookedCompute=_field("integer", "Percent of its compute that pods have booked."),
        pods=_field(
            "array",
            "The pods that have booked part of it.",
            items=_object(
                "One pod's booking.",
                namespace=_field("string", "The pod's namespace."),
                name=_field("string", "The pod's name."),
                uid=_field("string", "The pod's UID."),
                memoryMiB=_field("integer", "Memory booked on this card."),
                compute=_field("integer", "Percent of this card's compute."),
                tentative=_field(
                    "boolean", "The card is kept for the pod, which is not bound yet."
                ),
            ),
        ),
    ),
)


def _schemas(home: str) -> Json:
    items = _field("array", "The cards.", items={"$ref": f"{home}{_PREFIX}Gpu"})
    kinds = {"Gpu": GPU, "GpuList": _object("A list of cards.", **_HEAD, items=items)}
    return {_PREFIX + name: schema | {_KIND: [_kind(name)]} for name, schema in kinds.items()}


def _paths(home: str, *, v3: bool) -> Json:
    def operation(action: str, kind: str) -> Json:
        schema = {"schema": {"$ref": home + _PREFIX + kind}}
        body = {"content": {"application/json": schema}} if v3 else schema
        return {
            "operationId": f"{action}UsageGpuctlIo{USAGE_VERSION.capitalize()}Gpu",
            "responses": {"200": {"description": "OK", **body}},
            "x-kubernetes-action": action,
            _KIND: _kind("Gpu"),
        }

    text = {"schema": {"type": "string"}} if v3 else {"type": "string"}
    name = {"name": "name", "in": "path", "required": True, **text}
    return {
        f"/apis/{API_VERSION}/gpus": {"get": operation("list", "GpuList")},
        f"/apis/{API_VERSION}/gpus/{{name}}": {
            "get": operation("get", "Gpu"),
            "parameters": [name],
        },
    }


def documents() -> dict[str, Json]:
    """By URL path."""
    definitions, components = "#/definitions/", "#/components/schemas/"
    v2 = {"paths": _paths(definitions, v3=False), "definitions": _schemas(definitions)}
    v3 = {"paths": _paths(components, v3=True), "components": {"schemas": _schemas(components)}}
    own = f"/openapi/v3/apis/{API_VERSION}"
    digest = hashlib.sha512(msgspec.json.encode(v3)).hexdigest().upper()  # kubectl caches by it
    index = {f"apis/{API_VERSION}": {"serverRelativeURL": f"{own}?hash={digest}"}}
    return {
        "/openapi/v2": {"swagger": "2.0", "info": _INFO, **v2},
        "/openapi/v3": {"paths": index},
        own: {"openapi": "3.0.0", "info": _INFO, **v3},
    }
