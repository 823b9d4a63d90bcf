"""What keeps gpuctl running when nodes, or the API server, are under pressure."""

from collections.abc import Iterator

from gpuctl.install.options import Options, resource
from gpuctl.objects import own_pods
from gpuctl.objects.installation import labels_of
from gpuctl.objects.meta import Json

PRIORITY_CLASS = "gpuctl-critical"
AGENT_PRIORITY_CLASS = "system-node-critical"
"""A kubelet that is short of disk evicts, and refuses, every pod below Kubernetes' own classes."""


def class_for_own_pods() -> Json:
    """For placeholders and probes. Cluster Autoscaler buys no node for a priority below -10."""
    return resource(
        "scheduling.k8s.io/v1/PriorityClass",
        own_pods.PRIORITY_CLASS,
        "priority",
        value=0,
        preemptionPolicy="Never",
        description="The pods that gpuctl creates. They preempt nobody.",
    )


def priority(options: Options) -> Iterator[Json]:
    namespace = options.namespace
    yield resource(
        "scheduling.k8s.io/v1/PriorityClass",
        PRIORITY_CLASS,
        "priority",
        value=1_000_000_000,
        description="gpuctl's own pods. GPU pods cannot start without them.",
    )
    yield class_for_own_pods()
    # GKE admits that class only where a quota names it:
    # https://kubernetes.io/docs/concepts/policy/resource-quotas/#limit-priority-class-consumption-by-default
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": [AGENT_PRIORITY_CLASS]}
    quota = {"hard": {"pods": "1M"}, "scopeSelector": {"matchExpressions": [scope]}}
    yield resource("v1/ResourceQuota", "gpuctl-agent", "agent", namespace, spec=quota)
    for component in ("scheduler", "controller"):
        budget = {
            "maxUnavailable": 1,
            "selector": {"matchLabels": labels_of(component)},
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        }
        name = f"gpuctl-{component}"
        yield resource("policy/v1/PodDisruptionBudget", name, component, namespace, spec=budget)
    yield _lease_flow(options, "leader-election", "leader-election", "scheduler", "controller")
    yield _lease_flow(options, "heartbeats", "node-high", "agent")


def _lease_flow(options: Options, name: str, level: str, *components: str) -> Json:
    """Gives Lease renewals the API priority of Kubernetes' own, so that no burst delays them.

    https://kubernetes.io/docs/concepts/cluster-administration/flow-control/
    """
    accounts = [{"namespace": options.namespace, "name": f"gpuctl-{each}"} for each in components]
    leases = {
        "apiGroups": ["coordination.k8s.io"],
        "resources": ["leases"],
        "verbs": ["get", "create", "update", "patch"],
        "namespaces": [options.namespace],
    }
    subjects = [{"kind": "ServiceAccount", "serviceAccount": account} for account in accounts]
    spec = {
        "priorityLevelConfiguration": {"name": level},
        "matchingPrecedence": 1000,  # before service-accounts, at 9000
        "distinguisherMethod": {"type": "ByUser"},
        "rules": [{"subjects": subjects, "resourceRules": [leases]}],
    }
    kind = "flowcontrol.apiserver.k8s.io/v1/FlowSchema"
    return resource(kind, f"gpuctl-{name}", "priority", spec=spec)
