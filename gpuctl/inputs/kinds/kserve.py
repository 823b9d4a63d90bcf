"""KServe's InferenceService and LLMInferenceService, at their least number of replicas.

https://github.com/kserve/kserve/tree/master/pkg/controller
"""

from collections.abc import Iterator

from gpuctl.inputs.kinds import rolling
from gpuctl.inputs.kinds.base import Field, Labels, Replicas, Workload, merged, revision
from gpuctl.inputs.kinds.sets import groups
from gpuctl.objects import quantity
from gpuctl.objects.meta import Json, typed
from gpuctl.objects.pods import Resources

GROUP = "serving.kserve.io"
NAME, LLM_NAME = f"{GROUP}/inferenceservice", "app.kubernetes.io/name"
LLM_PART = ("app.kubernetes.io/part-of", "llminferenceservice")
_MAIN, _WORKER = "kserve-container", "worker-container"
_GPU = "nvidia.com/gpu"
_KNATIVE_REVISION = "serving.knative.dev/revision"
# Each of these holds the fields of the main container. All but `model` are older spellings.
_IMPLEMENTATIONS = (
    *("model", "sklearn", "xgboost", "tensorflow", "pytorch", "triton", "onnx", "huggingface"),
    *("pmml", "lightgbm", "paddle", "art", "alibi"),
)
_POD_FIELDS = (
    *("containers", "initContainers", "volumes", "nodeSelector", "affinity", "tolerations"),
    *("topologySpreadConstraints", "priorityClassName", "runtimeClassName", "resourceClaims"),
    *("schedulingGates", "hostNetwork", "overhead"),
)


def service(workload: Workload) -> Iterator[Replicas]:
    """An InferenceService's pods. A component that scales to zero needs one to answer at all."""
    workload.suspend_if(workload.metadata.annotations.get(f"{GROUP}/stop", "").lower() == "true")
    for name in ("predictor", "transformer", "explainer"):
        if not (component := workload.spec[name]):
            continue
        own = next((component[key] for key in _IMPLEMENTATIONS if component[key]), None)
        runtime = _runtime(workload, own["runtime"].text() if own else "")
        template = _template(workload, component, runtime["spec"], _MAIN, own)
        count = max(component["minReplicas"].number(1), 1)
        count = workload.size(count) if name == "predictor" else count
        stem, role = f"{workload.name}-{name}", {"component": name}
        labels = {NAME: workload.name, "pod-template-hash": revision(template)}
        if component["workerSpec"].value is not None:
            given, usual = component["workerSpec"], runtime["spec"]["workerSpec"]
            worker = _template(workload, given, usual, _WORKER, None)
            workers, head_gpus, worker_gpus = _multi_node(given, runtime, template, worker)
            template = _with_gpus(template, _MAIN, head_gpus)
            pods = Replicas(
                f"{stem}-worker",
                count * workers,
                _with_gpus(worker, _WORKER, worker_gpus),
                labels,
                role | {"app": f"isvc.{stem}-worker"},
            )
            rolling.surge_by([pods], [1])
            yield pods
        pods = Replicas(stem, count, template, labels | {"app": f"isvc.{stem}"}, role)
        pods.settings = own.value if own else None
        if _KNATIVE_REVISION in workload.pod_labels:  # a new one is made ready before it is used
            rolling.surge_whole([pods])
        else:
            rolling.like_deployment(pods, component["deploymentStrategy"])
        yield pods


def _runtime(workload: Workload, name: str) -> Field:
    found = workload.look_up("ServingRuntime", name) or workload.look_up(
        "ClusterServingRuntime", name
    )
    if name and not found:
        workload.lacks("ServingRuntime", name, "ClusterServingRuntime")
    return found


def _template(workload: Workload, given: Field, usual: Field, main: str, own: Field | None) -> Json:
    """A pod as the runtime has it, overridden by the service. An unnamed container is the main."""
    spec: Json = {"containers": [{"name": main}]}
    for source in (usual, given):
        fields = {key: source[key].value for key in _POD_FIELDS}
        containers = [{"name": main} | each.mapping() for each in source["containers"].elements()]
        if source is given and own is None and containers:
            containers[0]["name"] = main
        spec = merged(spec, fields | {"containers": containers})
    if own is not None:
        container = {"name": main, "resources": own["resources"].value, "image": own["image"].value}
        spec = merged(spec, {"containers": [container]})
    labels = usual["labels"].labels() | workload.metadata.labels | given["labels"].labels()
    annotations = workload.metadata.annotations | given["annotations"].labels()
    return {"metadata": {"labels": labels, "annotations": annotations}, "spec": spec}


def _multi_node(given: Field, runtime: Field, head: Json, worker: Json) -> tuple[int, int, int]:
    """Workers, and GPUs of the head and of a worker: computeRayNodeAndGPUs, in predictor.go."""
    pipeline, tensor = (
        max(given[key].number(runtime["spec"]["workerSpec"][key].number(1)), 1)
        for key in ("pipelineParallelSize", "tensorParallelSize")
    )
    if runtime["metadata"]["annotations"]["multinode/executor-backend"].text() == "mp":
        return pipeline - 1, tensor, tensor
    total, head_gpus, worker_gpus = pipeline * tensor, _gpus(head, given), _gpus(worker, given)
    if not worker_gpus:
        return max(total - (head_gpus or 1), 0), head_gpus or 1, 1
    workers = -(-total // worker_gpus) - 1
    if not workers or head_gpus >= total:
        return 0, total, 0
    return workers, head_gpus or total - worker_gpus * workers, worker_gpus


def _gpus(template: Json, place: Field) -> int:
    written = template["spec"]["containers"][0].get("resources") or {}
    resources = typed(written, Resources, place.path)
    return quantity.whole((resources.limits | resources.requests).get(_GPU, 0))


def _with_gpus(template: Json, container: str, count: int) -> Json:
    resources = {"limits": {_GPU: count}, "requests": {_GPU: count}}
    result: Json = merged(
        template, {"spec": {"containers": [{"name": container, "resources": resources}]}}
    )
    return result


def llm(workload: Workload) -> Iterator[Replicas]:
    """An LLMInferenceService's pods: a Deployment or a LeaderWorkerSet, and one for `prefill`."""
    workload.suspend_if(workload.metadata.annotations.get(f"{GROUP}/stop", "").lower() == "true")
    whole: Json = {}
    for reference in workload.spec["baseRefs"].elements():
        name = reference["name"].text()
        if not (config := workload.look_up("LLMInferenceServiceConfig", name)):
            workload.lacks("LLMInferenceServiceConfig", name)
        whole = merged(whole, config["spec"].mapping())
    spec = Field(merged(whole, workload.spec.mapping()), workload.spec.path)
    yield from _llm_part(workload, spec, "", "decode" if spec["prefill"] else "both")
    if spec["prefill"]:
        yield from _llm_part(workload, spec["prefill"], "-prefill", "prefill")


def _llm_part(workload: Workload, part: Field, suffix: str, role: str) -> Iterator[Replicas]:
    count = part["replicas"].number(max(part["scaling"]["minReplicas"].number(1), 1))
    count = count if suffix else workload.size(count)
    serving = {"kserve.io/component": "workload", "llm-d.ai/role": role}

    def template(key: str, component: str, more: Labels) -> Json:
        labels = {
            LLM_NAME: workload.name,
            LLM_PART[0]: LLM_PART[1],
            "app.kubernetes.io/component": f"llminferenceservice-workload{component}{suffix}",
        }
        metadata = {
            "labels": {**labels, **more, **part["labels"].labels()},
            "annotations": part["annotations"].labels(),
        }
        spec = merged({"containers": [{"name": "main"}]}, part[key].mapping())
        return {"metadata": metadata, "spec": spec}

    if part["worker"].value is None:
        stem = f"{workload.name}-kserve{suffix}"
        pods = Replicas(
            stem, count, template("template", "", serving), role={"llm-d.ai/role": role}
        )
        pods.settings = workload.spec["model"].value
        if rolling.needed_surge(part["rolloutStrategy"], count):
            rolling.surge_by([pods], [1])
        yield pods
        return
    parallel = part["parallelism"]  # ParallelismSpec.GetSize
    size = parallel["pipeline"].number(1)
    if parallel["data"] or parallel["dataLocal"]:
        size = max(parallel["data"].number(1) // max(parallel["dataLocal"].number(1), 1), 1)
    group = {
        "size": size,
        "leaderTemplate": template("template", "-leader", serving) if part["template"] else None,
        "workerTemplate": template("worker", "-worker", {} if part["template"] else serving),
    }
    name = f"{workload.name}-kserve-mn{suffix}"
    yield from groups(workload, name, count, Field(group, part.path), part["rolloutStrategy"])
