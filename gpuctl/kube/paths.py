"""URL paths of the API objects that gpuctl uses. With no name, a path is the collection's."""

from urllib.parse import quote

from gpuctl.objects import names

LIVE_PODS = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}
SUCCEEDED_PODS = {"fieldSelector": "status.phase=Succeeded"}


def path(prefix: str, plural: str, namespace: str | None = None, name: str | None = None) -> str:
    scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
    return f"{prefix}{scope}/{plural}" + (f"/{quote(name, safe='')}" if name else "")


def pods(namespace: str | None = None, name: str | None = None) -> str:
    return path("/api/v1", "pods", namespace, name)


def config_maps(namespace: str, name: str | None = None) -> str:
    return path("/api/v1", "configmaps", namespace, name)


def nodes(name: str | None = None) -> str:
    return path("/api/v1", "nodes", None, name)


def namespaces(name: str | None = None) -> str:
    return path("/api/v1", "namespaces", None, name)


def gpunodes(name: str | None = None) -> str:
    return path(f"/apis/{names.API_VERSION}", "gpunodes", None, name)


def gpuqueues(name: str | None = None) -> str:
    return path(f"/apis/{names.API_VERSION}", "gpuqueues", None, name)


def gpupods(namespace: str | None = None, name: str | None = None) -> str:
    return path(f"/apis/{names.API_VERSION}", "gpupods", namespace, name)


def resource_claims(namespace: str | None = None, name: str | None = None) -> str:
    return path("/apis/resource.k8s.io/v1", "resourceclaims", namespace, name)


def claim_templates(namespace: str, name: str) -> str:
    return path("/apis/resource.k8s.io/v1", "resourceclaimtemplates", namespace, name)


def resource_slices(name: str | None = None) -> str:
    return path("/apis/resource.k8s.io/v1", "resourceslices", None, name)


def device_classes() -> str:
    return path("/apis/resource.k8s.io/v1", "deviceclasses")


def budgets() -> str:
    return path("/apis/policy/v1", "poddisruptionbudgets")


def leases(namespace: str, name: str | None = None) -> str:
    return path("/apis/coordination.k8s.io/v1", "leases", namespace, name)
