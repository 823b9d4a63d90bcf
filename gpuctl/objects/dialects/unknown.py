"""Requests for GPUs that no dialect reads. They must never pass for an idle card."""

import re

from gpuctl.objects import names
from gpuctl.objects.dialects.base import limits
from gpuctl.objects.pods import Pod

_GPU_LIKE = re.compile(r"gpu|^nvidia\.com/(?!hostdev|mlnx|roce|rdma|sriov)|vcuda|qgpu", re.I)
_OTHER_VENDOR = re.compile(r"(^|\.)(amd\.com|intel\.com|habana\.ai|huawei\.com|iluvatar\.ai)/")
_ANNOTATIONS = ("gpu-fraction", "gpu-memory", "run.ai/mig-device")
_READ = re.compile(
    r"nvidia\.com/(gpu|gpu\.shared|gpumem|gpumem-percentage|gpucores|priority|mig-.*)"
    r"|aliyun\.com/gpu-mem|alibabacloud\.com/gpu-.*|tencent\.com/vcuda-.*"
)


def unknown_requests(pod: Pod) -> tuple[list[str], list[str]]:
    """Those that may be for NVIDIA cards, and those for other vendors' devices."""
    doubtful = [f"the DRA claim {claim.name}" for claim in pod.spec.resource_claims]
    doubtful += [f"the annotation {key}" for key in _ANNOTATIONS if key in pod.metadata.annotations]
    others = []
    for _, container in pod.containers():
        for name, value in limits(container).items():
            if "/" not in name or name.startswith(names.PREFIX) or str(value) == "0":
                continue
            if _OTHER_VENDOR.search(name):
                others += [name] if _GPU_LIKE.search(name) or "gaudi" in name else []
            elif _GPU_LIKE.search(name) and not _READ.fullmatch(name):
                doubtful.append(name)
    return list(dict.fromkeys(doubtful)), list(dict.fromkeys(others))
