"""The configuration of the kube-scheduler that calls `gpuctl serve`."""

from gpuctl.objects import names
from gpuctl.objects.meta import Json


def scheduler_config(
    extender_url: str, *, lease_namespace: str | None = None, dra: bool = False
) -> Json:
    """With a `lease_namespace` the scheduler is one of several replicas, and campaigns there."""
    election: Json = {"leaderElect": lease_namespace is not None}
    if lease_namespace is not None:
        election |= {"resourceName": names.SCHEDULER_LEASE, "resourceNamespace": lease_namespace}
    return {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "leaderElection": election,
        # The default, 50 calls a second, would be the bottleneck of a burst.
        "clientConnection": {"qps": 2000, "burst": 4000},
        # With a sample of the nodes, a pod can be refused although a card fits.
        "percentageOfNodesToScore": 100,
        "profiles": _dra_profiles() if dra else [{"schedulerName": names.SCHEDULER}],
        "extenders": [
            {
                "urlPrefix": extender_url.rstrip("/").removesuffix("/scheduler") + "/scheduler",
                "filterVerb": "filter",
                "prioritizeVerb": "prioritize",
                "bindVerb": "bind",
                "preemptVerb": "preempt",
                "weight": 1,
                "httpTimeout": "30s",
                "nodeCacheCapable": True,
                # If it were, a failed bind would fall back to a Binding with no allocation.
                "ignorable": False,
                "managedResources": [
                    {"name": name, "ignoredByScheduler": False} for name in names.RESOURCES
                ],
            }
        ],
    }


def _dra_profiles() -> list[Json]:
    """`serve` allocates gpuctl's claims. Only a pod that has others' needs kube-scheduler to."""
    without = {"multiPoint": {"disabled": [{"name": "DynamicResources"}]}}
    return [
        {"schedulerName": names.SCHEDULER, "plugins": without},
        {"schedulerName": names.CLAIMS_SCHEDULER},
    ]
