"""Finding a request for GPUs in an object of any shape, so that none is dropped in silence."""

import re
from typing import Any

from gpuctl.objects import names
from gpuctl.text import quoted

MAY_MENTION = re.compile(
    rb"gpu|accelerator|nvidia\.com/|vcuda|mig[-.]|resourceClaims", re.IGNORECASE
)
"""A quick test of an object's JSON, which all that `gpu_request_in` finds also passes."""

_RESOURCE = re.compile(r"[\w.-]+/.*(gpu|vcuda|mig-).*|nvidia\.com/.+|mig\.das\.com/.+", re.I)
_PLAIN_KEY = re.compile(r"(num_?|nvidia_?)?gpus?(_?(count|limit|per_?\w+))?", re.I)
_SPARK_KEY = re.compile(r"spark\.\w+\.resource\.gpu\.amount")
_NAME = (
    r"nvidia\.com/(gpu(\.shared)?|mig-[\w.+]{1,20})|gpuctl\.io/(gpu|memory|compute)"
    r"|(num[-_]?)?gpus?([-_]?(count|limit|per[-_]?[a-z]{1,10}))?"
)
_FLAG = r"--(num-)?gpus?(-per-[a-z]{1,10})?"
_QUOTE = r"""\\?["']?"""
_AMOUNT = r"[1-9][0-9]{0,3}(?![0-9.])\w{0,2}|0\.[0-9]{1,3}|\{\{|\$"
_IN_TEXT = re.compile(rf"(\b({_NAME}){_QUOTE} ?[:=] *|{_FLAG} +){_QUOTE}({_AMOUNT})", re.I)
"""A request in a command line, or in a manifest or a patch that is kept as text."""
_PROFILE = re.compile(r"[\w.-]{1,60}(:[\w.-]{1,30})?:[1-9][0-9]?")
"""A kind of card and a number, as in ``nvidia-gpu-l4:2`` or Slurm's ``gpu:a100:4``."""
_NOT_TEXT = re.compile("image|tag|description|url|host|address|message", re.IGNORECASE)
_ANNOTATIONS = ("gpu-fraction", "gpu-memory", "alibabacloud.com/gpu-count")
_NO_REQUESTS = frozenset(
    {"status", "managedFields", "labels", "nodeSelector", "matchLabels", "selector"}
    | {"tolerations", "affinity", "taints"}
)


def gpu_request_in(value: Any, *, in_text: bool = False) -> str | None:
    """The first thing in parsed JSON that looks like a request for GPUs.

    `in_text` also looks inside strings, which suits an object of an unknown kind and not a pod.
    """
    stack = [("", value)]
    while stack:
        key, value = stack.pop()
        found = None
        if key == "annotations" and isinstance(value, dict):
            found = next((name for name in _ANNOTATIONS if name in value), None)
        elif key not in _NO_REQUESTS and value and value != "0":
            found = _request(key, value)
            if isinstance(value, dict):
                stack += reversed(value.items())
            elif isinstance(value, list):
                is_command = all(isinstance(each, str) for each in value)
                stack += [("", " ".join(value))] if is_command else [("", each) for each in value]
            elif in_text and isinstance(value, str):
                found = found or _request_in_text(key, value)
        if found:
            return found
    return None


def _request_in_text(key: str, text: str) -> str | None:
    if _NOT_TEXT.search(key):
        return None
    if _PROFILE.fullmatch(text) and re.search("gpu|accelerator", key + text, re.IGNORECASE):
        return f"request {quoted(text)}"
    found = _IN_TEXT.search(text)
    return f"request {quoted(found[0])}" if found else None


def _request(key: str, value: Any) -> str | None:
    if key == "resourceClaims":
        return key
    if isinstance(value, dict | list | bool):
        return None
    if key in ("name", "deviceName", "resourceName"):  # as Spark and KubeVirt write it
        return value if isinstance(value, str) and value.startswith("nvidia.com/") else None
    is_amount = not isinstance(value, str) or value[0].isdigit() or value[0] in "{$"
    named = key.startswith(names.PREFIX) or _RESOURCE.fullmatch(key) or _PLAIN_KEY.fullmatch(key)
    return key if is_amount and (named or _SPARK_KEY.fullmatch(key)) else None
