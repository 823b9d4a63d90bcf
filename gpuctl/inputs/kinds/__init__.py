"""The table of workload kinds. To read another kind, write its function and add a row."""

from collections.abc import Callable, Iterable

from msgspec import Struct

from gpuctl.inputs.kinds import (
    aibrix,
    builtin,
    dynamo,
    grove,
    kserve,
    kubeai,
    kubeflow,
    kubevirt,
    nim,
    ray,
    sets,
)
from gpuctl.inputs.kinds.base import Replicas, Workload


class Kind(Struct, frozen=True):
    """A kind of object whose controller makes pods."""

    group: str
    kind: str
    pods: Callable[[Workload], Iterable[Replicas]]
    label: str = ""
    """A label of its pods and child objects that tells its name, for a dump with links missing."""
    suffix: str = ""
    """A pattern for what that label adds to the name."""
    ends: bool = False
    """Whether it runs to completion, so that a finished pod is not replaced."""
    scales: bool = True
    aliases: tuple[str, ...] = ()
    """kubectl's short names."""
    beside: tuple[str, str] | None = None
    """A label and a value without which `label` tells nothing, since everybody uses it."""

    @property
    def name(self) -> str:
        """What keys and messages call it. Volcano's Job is not Kubernetes' own."""
        return "VolcanoJob" if self.group == sets.VOLCANO else self.kind


_RAY_SUFFIX = "(-raycluster)?-[a-z0-9]{5}"
_VIRT = "kubevirt.io"

# Owners come before the kinds that they make, since the first label that matches counts.
KINDS = (
    Kind(kserve.GROUP, "InferenceService", kserve.service, kserve.NAME, aliases=("isvc",)),
    Kind(
        kserve.GROUP,
        "LLMInferenceService",
        kserve.llm,
        kserve.LLM_NAME,
        aliases=("llmisvc",),
        beside=kserve.LLM_PART,
    ),
    Kind(dynamo.GROUP, "DynamoGraphDeployment", dynamo.graph, dynamo.NAME, aliases=("dgd",)),
    Kind(dynamo.GROUP, "DynamoComponentDeployment", dynamo.component, aliases=("dcd",)),
    Kind(
        grove.GROUP,
        "PodCliqueSet",
        grove.clique_set,
        grove.NAME,
        aliases=("pcs",),
        beside=grove.MANAGED,
    ),
    Kind(grove.GROUP, "PodGangSet", grove.clique_set, grove.NAME, beside=grove.MANAGED),
    Kind(aibrix.GROUP, "StormService", aibrix.storm_service, aibrix.STORM_NAME),
    Kind(aibrix.GROUP, "RayClusterFleet", aibrix.fleet, aibrix.FLEET_NAME),
    Kind(kubeai.GROUP, "Model", kubeai.model, kubeai.NAME, beside=kubeai.MANAGED),
    Kind(nim.GROUP, "NIMService", nim.service, nim.NAME, beside=nim.MANAGED),
    Kind(kubeflow.TRAINER, "TrainJob", kubeflow.train_job, sets.JOBSET_NAME, ends=True),
    *(
        Kind("kubeflow.org", kind, kubeflow.job, kubeflow.NAME, ends=True)
        for kind in ("PyTorchJob", "TFJob", "MPIJob", "XGBoostJob", "PaddleJob", "JAXJob", "MXJob")
    ),
    Kind("jobset.x-k8s.io", "JobSet", sets.jobset, sets.JOBSET_NAME, ends=True),
    Kind("leaderworkerset.x-k8s.io", "LeaderWorkerSet", sets.lws, sets.LWS_NAME, aliases=("lws",)),
    Kind("ray.io", "RayJob", ray.job, ray.CLUSTER, _RAY_SUFFIX, ends=True),
    Kind("ray.io", "RayService", ray.service, ray.CLUSTER, _RAY_SUFFIX),
    Kind("ray.io", "RayCluster", ray.cluster, ray.CLUSTER),
    Kind(sets.VOLCANO, "Job", sets.volcano, sets.VOLCANO_NAME, ends=True, aliases=("vcjob", "vj")),
    Kind(_VIRT, "VirtualMachine", kubevirt.machine, kubevirt.NAME, scales=False, aliases=("vm",)),
    Kind(_VIRT, "VirtualMachineInstance", kubevirt.instance, kubevirt.NAME, scales=False),
    Kind("argoproj.io", "Rollout", builtin.rollout, aliases=("ro",)),
    Kind("batch", "CronJob", builtin.cron_job, "job-name", "-[0-9]{8,10}", aliases=("cj",)),
    Kind("batch", "Job", builtin.job, ends=True),
    Kind("apps", "Deployment", builtin.deployment, aliases=("deploy",)),
    Kind("apps", "StatefulSet", builtin.stateful_set, aliases=("sts",)),
    Kind("apps", "DaemonSet", builtin.daemon_set, scales=False, aliases=("ds",)),
    Kind("apps", "ReplicaSet", builtin.replica_set, aliases=("rs",)),
    Kind("", "ReplicationController", builtin.replica_set, aliases=("rc",)),
)
BY_NAME = {each.name: each for each in KINDS}
_BY_GROUP = {(each.group, each.kind): each for each in KINDS}

REFERRED_KINDS = frozenset(
    {
        "TrainingRuntime",
        "ClusterTrainingRuntime",
        "ServingRuntime",
        "ClusterServingRuntime",
        "LLMInferenceServiceConfig",
        "VirtualMachineInstancetype",
        "VirtualMachineClusterInstancetype",
        "NIMCache",
        "PodGroup",
    }
)
"""Objects that make no pods, and that workloads or pods refer to."""


def find_kind(group: str, kind: str) -> Kind | None:
    """The row for an object. With no group of a custom resource, its kind alone decides."""
    return _BY_GROUP.get((group, kind)) if "." in group else BY_NAME.get(kind)
