"""Requests for GPUs that no dialect reads. They must never pass for an idle card."""

import functools
import re
from collections.abc import Container

from gpuctl.objects import names
from gpuctl.objects.dialects.base import Meaning
from gpuctl.objects.pods import Pod

_GPU_LIKE = re.compile(r"gpu|^nvidia\.com/(?!hostdev|mlnx|roce|rdma|sriov)|vcuda|qgpu", re.I)
_OTHER_VENDOR = re.compile(r"(^|\.)(amd\.com|intel\.com|habana\.ai|huawei\.com|iluvatar\.ai)/")
_PASSED_THROUGH = re.compile(r"nvidia\.com/([A-Z][\w.-]*|pgpu)")
"""KubeVirt's and Kata's plugin names a card that is bound to VFIO, or a vGPU type, like this."""
_ANNOTATIONS = ("gpu-fraction", "gpu-memory", "run.ai/mig-device")
_READ = re.compile(
    r"nvidia\.com/(gpu|gpu\.shared|gpumem|gpumem-percentage|gpucores|priority|mig-.*)"
    r"|aliyun\.com/gpu-mem|alibabacloud\.com/gpu-.*|tencent\.com/vcuda-.*"
)


def unknown_requests(
    pod: Pod, meaning: Meaning | None, offered: Container[str]
) -> tuple[list[str], list[str]]:
    """A pod's unread requests: those that may be for NVIDIA cards, and those for other devices.

    `offered` has the resources that the input's nodes have.
    """
    read, annotations = meaning.read if meaning else (), pod.metadata.annotations
    doubtful, others = list(meaning.unread if meaning else ()), list[str]()
    if annotations:
        doubtful += [
            f"the annotation {k}" for k in _ANNOTATIONS if k in annotations and k not in read
        ]
    for _, container in pod.containers():
        resources = container.resources
        for name, value in (*resources.limits.items(), *resources.requests.items()):
            if (foreign := _is_for_nvidia(name)) is None or name in read or str(value) == "0":
                continue
            counted = not foreign or (name in offered and _PASSED_THROUGH.fullmatch(name))
            (others if counted else doubtful).append(name)
    return list(dict.fromkeys(doubtful)), list(dict.fromkeys(others))


@functools.lru_cache(maxsize=1024)
def _is_for_nvidia(name: str) -> bool | None:
    """Whether an unread GPU resource is NVIDIA's.

    None for a resource that is no GPU, or that a dialect always reads.
    """
    if "/" not in name or name.startswith(names.PREFIX) or _READ.fullmatch(name):
        return None
    if _OTHER_VENDOR.search(name):
        return False if _GPU_LIKE.search(name) or "gaudi" in name else None
    return True if _GPU_LIKE.search(name) else None
