"""Giving a GPU pod a claim of its own, and keeping every pod from another's.

The kubelet hands a prepared claim's devices to any pod that names it, without asking the agent.
So a name of gpuctl's never survives admission: it is replaced, removed, or the pod is refused.
"""

from gpuctl.errors import InputError
from gpuctl.objects import names, resource_claims
from gpuctl.objects.asks import read_asks
from gpuctl.objects.meta import Json, typed
from gpuctl.objects.pods import Pod
from gpuctl.objects.resource_claims import DRA, ENTRY, MOST_REQUESTS
from gpuctl.server.webhook.mutation import containers


def admit_claims(pod: Json, hand_off: str) -> None:
    """Edit a pod that `mutation.admit` has seen. Raises `InputError` to refuse it."""
    parsed = typed(pod, Pod, "the pod")
    gpu_containers = [ask.container for ask in read_asks(parsed)]
    for entry in filter(resource_claims.is_gpuctls, parsed.spec.resource_claims):
        if entry.name != ENTRY or not gpu_containers:
            raise InputError(
                f"the claim {entry.resource_claim_name} holds another pod's GPUs; remove "
                f"{entry.name} from resourceClaims, and ask with limits such as {names.MEMORY}"
            )
    if resource_claims.claim_name(parsed):  # it is a copy, or the webhook is called again
        _remove_claim(pod)
    if hand_off != DRA:
        return
    others = resource_claims.other_claims(parsed)
    # Only this profile gives a pod the devices that stand behind an extended resource.
    is_for_devices = others or any(resource_claims.extended_resources(parsed))
    if is_for_devices and pod["spec"].get("schedulerName") == names.SCHEDULER:
        pod["spec"]["schedulerName"] = names.CLAIMS_SCHEDULER
    if not gpu_containers or resource_claims.declines_claim(parsed):
        return
    if resource_claims.written_claims(parsed):
        return
    if any(entry.name == ENTRY for entry in others):
        raise InputError(f"resourceClaims has an entry {ENTRY}, which gpuctl needs; rename it")
    if len(gpu_containers) > MOST_REQUESTS:
        raise InputError(
            f"{len(gpu_containers)} containers ask for GPUs, and a claim can serve "
            f"{MOST_REQUESTS}; split the pod, or annotate it {names.HAND_OFF}: device-plugin"
        )
    resource_claims.write_references(pod, resource_claims.new_name(), gpu_containers)
    resource_claims.check_references(typed(pod, Pod, "the pod"), gpu_containers)


def _remove_claim(pod: Json) -> None:
    lists = [(each.get("resources", {}), "claims") for each in containers(pod)]
    for parent, key in (*lists, (pod["spec"], "resourceClaims")):
        if kept := [each for each in parent.pop(key, ()) if each.get("name") != ENTRY]:
            parent[key] = kept
