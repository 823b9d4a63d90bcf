"""The NIM operator's NIMService, and the NIMPipeline that makes several.

https://github.com/NVIDIA/k8s-nim-operator/tree/main/api/apps/v1alpha1
"""

import json
from collections.abc import Iterator

from msgspec.structs import replace

from gpuctl.errors import InputError
from gpuctl.inputs.kinds.base import Field, Replicas, Workload, merged
from gpuctl.inputs.kinds.sets import groups
from gpuctl.objects.meta import Json, Loose
from gpuctl.text import quoted

GROUP = "apps.nvidia.com"
NAME, MANAGED = "app.kubernetes.io/instance", ("app.kubernetes.io/managed-by", "k8s-nim-operator")

_GPU, _DRIVER = "nvidia.com/gpu", "gpu.nvidia.com"
_COPIED = ("nodeSelector", "tolerations", "affinity", "runtimeClassName", "priorityClassName")
_OPERATORS = {
    "Equal": "==",
    "NotEqual": "!=",
    "GreaterThan": ">",
    "GreaterThanOrEqual": ">=",
    "LessThan": "<",
    "LessThanOrEqual": "<=",
}


def services_of(pipeline: Loose, place: str) -> Iterator[Loose]:
    """The NIMServices that a pipeline makes."""
    for each in Field(pipeline.spec, f"{place}: spec")["services"].elements():
        if each["enabled"]:
            metadata = replace(pipeline.metadata, name=each["name"].text(pipeline.metadata.name))
            yield Loose(metadata, each["spec"].mapping())


def service(workload: Workload) -> Iterator[Replicas]:
    """A Deployment's pods, or a LeaderWorkerSet's. Neither starts a pod before it stops one."""
    spec = workload.spec
    replicas = spec["scale"]["hpa"]["minReplicas"] if spec["scale"]["enabled"] else spec["replicas"]
    count, claims = workload.size(replicas.number(1)), _claims(workload)
    resources = merged(spec["resources"].mapping(), _implied_gpus(workload))
    image = ":".join(
        filter(None, (spec["image"]["repository"].text(), str(spec["image"]["tag"].value or "")))
    )

    def template(container: str) -> Json:
        labels = dict([MANAGED, (NAME, workload.name)]) | spec["labels"].labels()
        main = {key: spec[key].value for key in ("command", "args", "env")}
        main |= {"name": container, "image": image, "resources": resources}
        pod_spec = {key: spec[key].value for key in _COPIED}
        pod_spec |= {"containers": [main], "resourceClaims": claims}
        if spec["podAffinity"] and not spec["affinity"]:
            pod_spec["affinity"] = {"podAffinity": spec["podAffinity"].value}
        metadata = {"labels": labels, "annotations": spec["annotations"].labels()}
        return {"metadata": metadata, "spec": pod_spec}

    if multi := spec["multiNode"]:
        group = {
            "size": multi["parallelism"]["pipeline"].number(multi["size"].number(1)),
            "leaderTemplate": template("nim-leader"),
            "workerTemplate": template("nim-worker"),
        }
        yield from groups(workload, f"{workload.name}-lws", count, Field(group, multi.path))
    else:
        yield Replicas(workload.name, count, template(f"{workload.name}-ctr"))


def _implied_gpus(workload: Workload) -> Json:
    """The limit that the operator adds for a cached profile, where the service states no GPUs."""
    spec, cache = workload.spec, workload.spec["storage"]["nimCache"]
    stated = (*spec["resources"]["limits"].mapping(), *spec["resources"]["requests"].mapping())
    if _GPU in stated or spec["draResources"] or not cache["profile"]:
        return {}
    if multi := spec["multiNode"]:
        return {
            "limits": {_GPU: multi["parallelism"]["tensor"].number(multi["gpusPerPod"].number(1))}
        }
    for each in workload.look_up("NIMCache", cache["name"].text())["status"]["profiles"].elements():
        if each["name"].text() == cache["profile"].text():
            config = each["config"]
            return {"limits": {_GPU: config["tensorParallelism"].value or config["tp"].value or 1}}
    workload.notes.append(
        "takes its number of GPUs from its cached profile, and is shown with 1; add "
        "`kubectl get nimcaches -A -o json`"
    )
    return {"limits": {_GPU: 1}}


def _claims(workload: Workload) -> list[Json]:
    """The pods' DRA claims. A template that the operator would make is added to the workload."""
    claims = []
    for index, each in enumerate(workload.spec["draResources"].elements()):
        claim = {key: each[key].value for key in ("resourceClaimName", "resourceClaimTemplateName")}
        if creation := each["claimCreationSpec"]:
            name = claim["resourceClaimTemplateName"] = f"{workload.name}-claim-{index}"
            requests = list(map(_request, creation["devices"].elements()))
            workload.claim_templates[name] = {"devices": {"requests": requests}}
        claims.append(claim | {"name": f"claim-{index}"})
    return claims


def _request(device: Field) -> Json:
    def term(selector: Field, part: str) -> str:
        domain, _, name = selector["key"].text().rpartition("/")
        domain, value = domain or device["driverName"].text(_DRIVER), selector["value"]
        read, written = f"device.{part}[{json.dumps(domain)}].{name}", selector["op"].text("Equal")
        if (operator := _OPERATORS.get(written)) is None:
            fix = f"use one of {', '.join(_OPERATORS)}"
            raise InputError(f"{selector['op'].path} is {quoted(written)}; {fix}")
        if part == "capacity":
            return f"{read}.compareTo(quantity({json.dumps(str(value.value))})) {operator} 0"
        if version := value["versionValue"].text():
            return f"{read}.compareTo(semver({json.dumps(version)})) {operator} 0"
        return f"{read} {operator} {json.dumps(next(iter(value.mapping().values()), None))}"

    expressions = [each.text() for each in device["celExpressions"].elements()]
    expressions += [term(each, "attributes") for each in device["attributeSelectors"].elements()]
    expressions += [term(each, "capacity") for each in device["capacitySelectors"].elements()]
    return {
        "name": device["name"].text(),
        "deviceClassName": device["deviceClassName"].text(_DRIVER),
        "count": device["count"].number(1),
        "selectors": [{"cel": {"expression": each}} for each in expressions],
    }
