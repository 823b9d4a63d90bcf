"""The tables that kubectl prints, and the columns of `kubectl get gpus`."""

from collections.abc import Callable, Iterable

from gpuctl.objects.meta import Json

_NAMED_PODS = 3
# Name, type, and whether only `-o wide` shows it.
_COLUMNS = (
    ("Name", "string", False),
    ("Model", "string", False),
    ("Health", "string", False),
    ("Booked MiB", "string", False),
    ("Compute", "integer", False),
    ("Pods", "string", False),
    ("UUID", "string", True),
    ("Enforcement", "string", True),
    ("Fault", "string", True),
)


def table(gpus: Iterable[Json], version: str) -> Json:
    return table_of(gpus, version, _COLUMNS, _cells)


def table_of(
    items: Iterable[Json],
    version: str,
    heads: Iterable[tuple[str, str, bool]],
    cells: Callable[[Json], list[object]],
) -> Json:
    columns = [
        {
            "name": name,
            "type": kind,
            "format": "name" if name == "Name" else "",
            "description": name,
            "priority": int(wide),
        }
        for name, kind, wide in heads
    ]
    return {
        "apiVersion": "meta.k8s.io/v1",
        "kind": "Table",
        "metadata": {"resourceVersion": version},
        "columnDefinitions": columns,
        "rows": [{"cells": cells(each), "object": each} for each in items],
    }


def _cells(gpu: Json) -> list[object]:
    spec, status = gpu["spec"], gpu["status"]
    pods = [f"{pod['namespace']}/{pod['name']}" for pod in status["pods"]]
    more = f" +{len(pods) - _NAMED_PODS}" if len(pods) > _NAMED_PODS else ""
    return [
        gpu["metadata"]["name"],
        spec["model"],
        status["health"],
        f"{status['bookedMemoryMiB']}/{status['memoryMiB']}",
        status["bookedCompute"],
        ",".join(pods[:_NAMED_PODS]) + more or "<none>",
        spec["uuid"],
        status["enforcement"],
        status["fault"],
    ]
