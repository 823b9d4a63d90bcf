"""KubeAI's Model, whose request is the name of a profile and a multiple of it.

https://github.com/substratusai/kubeai/tree/main/internal/modelcontroller
https://github.com/substratusai/kubeai/blob/main/charts/kubeai/values.yaml
"""

import re
from collections.abc import Iterator

from gpuctl.errors import InputError
from gpuctl.inputs.kinds import rolling
from gpuctl.inputs.kinds.base import Field, Replicas, Workload
from gpuctl.objects import quantity
from gpuctl.objects.meta import Json
from gpuctl.text import quoted

GROUP = "kubeai.org"
NAME, MANAGED = "model", ("app.kubernetes.io/managed-by", "kubeai")
PROFILE = "resourceProfile"
"""The kind under which a dump has each of the profiles in KubeAI's ConfigMap."""

_ADD_CONFIG = "add `kubectl get configmap kubeai-config -o json`"
_RESOURCES = {
    "nvidia-gpu": "nvidia.com/gpu",
    "amd-gpu": "amd.com/gpu",
    "google-tpu": "google.com/tpu",
}
_HOST = {"cpu": ("1", "2Gi"), "nvidia-gpu-l4": ("6", "24Gi"), "nvidia-gpu-l40s": ("6", "24Gi")}
_COPIED = ("nodeSelector", "affinity", "tolerations", "runtimeClassName")


def model(workload: Workload) -> Iterator[Replicas]:
    """A Model's servers. One that is yet to be applied needs one to answer at all."""
    spec, written = workload.spec, workload.spec["resourceProfile"]
    if not (found := re.fullmatch("([^:]+):([0-9]{1,6})", written.text())):
        fix = "write a profile and a multiple, such as nvidia-gpu-l4:2"
        raise InputError(f"{written.path} is {quoted(written.text())}; {fix}")
    if (profile := _profile(workload, found[1])) is None:
        return
    count = spec["replicas"].number(0)
    if not spec["autoscalingDisabled"]:
        count = min(max(count, spec["minReplicas"].number(0)), spec["maxReplicas"].number(2**31))
        if not count and not workload.metadata.stored:
            count, workload.idle = 1, "scales from zero"
    resources = {key: _times(profile[key], int(found[2])) for key in ("requests", "limits")}
    pod_spec = {key: profile[key].value for key in _COPIED} | {
        "containers": [{"name": "server", "image": spec["image"].value, "resources": resources}],
        "priorityClassName": spec["priorityClassName"].value,
    }
    pods = Replicas(
        f"model-{workload.name}",
        workload.size(count),
        {"spec": pod_spec},
        dict([MANAGED, (NAME, workload.name), ("app", "model")]),
        settings={key: spec[key].value for key in ("url", "engine", "args", "env")},
    )
    rolling.surge_by([pods], [1])  # the chart's `modelRollouts.surge`
    yield pods


def _profile(workload: Workload, name: str) -> Field | None:
    """The profile in the ConfigMap, or else the chart's usual one, which selects no node."""
    if configured := workload.look_up(PROFILE, name)["spec"]:
        return configured
    resource = next((each for stem, each in _RESOURCES.items() if name.startswith(stem)), "")
    if not resource and name not in _HOST:
        workload.notes.append(f"is not counted, as its profile {name} is unknown; {_ADD_CONFIG}")
        return None
    profile: Json = {"requests": dict(zip(("cpu", "memory"), _HOST.get(name, ()), strict=False))}
    if resource:
        profile["limits"] = {resource: 1}
        profile["tolerations"] = [{"key": resource, "value": "present", "effect": "NoSchedule"}]
        workload.notes.append(
            f"is shown on any model of card, as its profile is not in the input; {_ADD_CONFIG}"
        )
    return Field(profile, workload.spec["resourceProfile"].path)


def _times(amounts: Field, multiple: int) -> Json:
    product = {}
    for name, value in amounts.mapping().items():
        try:
            thousandths = quantity.rounded_up(str(value), 1000) * multiple
        except InputError as error:
            raise InputError(f"{amounts[name].path}: {error}") from error
        product[name] = f"{thousandths}m" if thousandths % 1000 else str(thousandths // 1000)
    return product
