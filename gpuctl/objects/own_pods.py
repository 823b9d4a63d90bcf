"""What every pod that gpuctl creates has, so that none of a cluster's defaults makes it harmful."""

from gpuctl.objects.meta import Json

PRIORITY_CLASS = "gpuctl-no-preemption"
"""Without it, such a pod would get the cluster's default class, and might preempt tenants."""


def made_harmless(pod: Json) -> Json:
    """The pod, once it preempts nobody, takes no room, has no sidecar and meets `restricted`."""
    metadata, spec = pod["metadata"], pod["spec"]
    metadata["labels"] = metadata.get("labels", {}) | {"sidecar.istio.io/inject": "false"}
    metadata["annotations"] = metadata.get("annotations", {}) | {"linkerd.io/inject": "disabled"}
    spec |= {
        "priorityClassName": PRIORITY_CLASS,
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 0,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 65532,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    for container in spec["containers"]:
        container["securityContext"] = {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
        }
        # Written out, since a LimitRange fills in what is not.
        container.setdefault("resources", {})["requests"] = {"cpu": "0", "memory": "0"}
    return pod
