"""Finding a request for GPUs in an object of any shape, so that none is dropped in silence."""

import re
from typing import Any

from gpuctl.objects import names

MAY_MENTION = re.compile(rb"gpu|nvidia\.com/|vcuda|mig[-.]|resourceClaims", re.IGNORECASE)
"""A quick test of an object's JSON, which all that `gpu_request_in` finds also passes."""

_RESOURCE = re.compile(r"[\w.-]+/.*(gpu|vcuda|mig-).*|nvidia\.com/.+|mig\.das\.com/.+", re.I)
_PLAIN_KEY = re.compile(r"(num_?|nvidia_?)?gpus?(_?(count|limit|per_?\w+))?", re.I)
_ANNOTATIONS = ("gpu-fraction", "gpu-memory", "alibabacloud.com/gpu-count")
_NO_REQUESTS = frozenset(
    {"status", "managedFields", "labels", "nodeSelector", "matchLabels", "selector"}
    | {"tolerations", "affinity", "taints"}
)


def gpu_request_in(value: Any) -> str | None:
    """The name of the first thing in parsed JSON that looks like a request for GPUs."""
    stack = [value]
    while stack:
        value = stack.pop()
        if isinstance(value, list):
            stack += value
        elif isinstance(value, dict):
            for key, inner in value.items():
                if key == "annotations" and isinstance(inner, dict):
                    found = next((name for name in _ANNOTATIONS if name in inner), None)
                elif key in _NO_REQUESTS or not inner or inner == "0":
                    continue
                else:
                    found = _request(key, inner)
                    stack.append(inner)
                if found:
                    return found
    return None


def _request(key: str, value: Any) -> str | None:
    if key == "resourceClaims":
        return key
    if isinstance(value, dict | list | bool):
        return None
    if key in ("name", "deviceName", "resourceName"):  # as Spark and KubeVirt write it
        return value if isinstance(value, str) and value.startswith("nvidia.com/") else None
    is_amount = not isinstance(value, str) or value[0].isdigit() or value[0] in "{$"
    named = key.startswith(names.PREFIX) or _RESOURCE.fullmatch(key) or _PLAIN_KEY.fullmatch(key)
    return key if is_amount and named else None
