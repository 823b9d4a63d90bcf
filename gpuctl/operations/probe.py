"""Proving a node: a pod asks for a small share there, and reports what it was given."""

import re
from typing import NamedTuple

from msgspec import Struct

from gpuctl.core.model.inventory import Card
from gpuctl.errors import RunError
from gpuctl.kube import paths
from gpuctl.kube.client import Client
from gpuctl.objects import names, resource_claims, variables
from gpuctl.objects.gpunodes import read_gpunode
from gpuctl.objects.installation import labels_of
from gpuctl.objects.meta import Json, Loose, typed
from gpuctl.objects.own_pods import made_harmless
from gpuctl.objects.pods import Pod
from gpuctl.objects.records import read_record
from gpuctl.operations.installed import installed_settings
from gpuctl.operations.progress import GaveUp, wait_for
from gpuctl.operations.tenants import is_agent, live_pods
from gpuctl.text import counted

_SHARE = "64Mi"
_LIBRARY = "libcuda.so.1"
_UVM = "/dev/nvidia-uvm"
_FOLDERS = (
    "/usr/lib/*-linux-gnu /usr/lib64 /usr/lib /usr/local/nvidia/lib64 /usr/local/glibc/usr/lib"
)
# It reports in its termination message, which needs no right to read logs and no route to the node.
SCRIPT = f"""
{{
echo "memory=${variables.MEMORY}"
cached=$(PATH=$PATH:/sbin ldconfig -p 2>/dev/null | sed -n 's/.*{_LIBRARY} .*=> //p')
for folder in {_FOLDERS}; do cached="$cached $folder/{_LIBRARY}"; done
for file in $cached; do [ -s "$file" ] && echo "library=$file"; done
for file in /dev/nvidia[0-9]*; do [ -e "$file" ] && echo "device=$file"; done
[ -c {_UVM} ] && echo "uvm=yes"
true
}} > "$0"
"""


class ProbeOptions(Struct, frozen=True, kw_only=True):
    """Where and how the probe pod runs."""

    namespace: str
    image: str = ""
    """Any image with a shell. The default is that of the node's agent."""
    timeout_s: float = 300.0


class _Outcome(NamedTuple):
    pod: Pod
    report: str


async def probe(client: Client, node: str, options: ProbeOptions) -> str:
    """What the pod saw, in words. Raises `RunError` if that is not its card and its driver."""

    async def ready_cards() -> tuple[Card, ...] | None:
        gpunode = await client.find(paths.gpunodes(node), Loose)
        if gpunode is None or gpunode.status.get("switchingTo"):  # its cards return by themselves
            return None
        inventory = read_gpunode(gpunode)
        return inventory.cards if inventory and inventory.ready else None

    what = f"the agent on {node} to report its cards; see its log"
    cards = await wait_for(ready_cards, options.timeout_s, what)
    if not (usable := [card for card in cards if card.healthy and not card.disabled]):
        raise RunError(f"no card of {node} is in service: {cards[0].fault or 'they are cordoned'}")
    spec = await _agents_spec(client, node)
    if not (image := options.image or spec.get("containers", [{}])[0].get("image")):
        raise RunError(f"{node} has no agent pod to take an image from; pass --probe-image")
    pod = _pod(node, usable, image)
    pod["spec"]["imagePullSecrets"] = spec.get("imagePullSecrets")
    # The class that the webhook gives to users' pods, which need not be the agent's.
    settings = await installed_settings(client, options.namespace)
    pod["spec"]["runtimeClassName"] = settings.pod_runtime_class or None
    made = await client.post(paths.pods(options.namespace), pod)
    path = paths.pods(options.namespace, made["metadata"]["name"])
    try:
        outcome = await _outcome(client, path, node, options.timeout_s)
    finally:
        await client.delete(path)
    return _verdict(node, outcome, cards)


async def _agents_spec(client: Client, node: str) -> Json:
    for pod in filter(is_agent, await live_pods(client, node)):
        return (await client.get(paths.pods(pod.namespace, pod.metadata.name), Loose)).spec
    return {}


def _pod(node: str, cards: list[Card], image: str) -> Json:
    """The webhook leaves gpuctl's own namespace alone, so this writes all that it would."""
    uncut = [card for card in cards if card.mig is None]
    whole = uncut and all(card.whole_only or not card.memory_mib for card in uncut)
    here = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [here]}}
    container = {
        "name": "probe",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["sh", "-c", SCRIPT, "/dev/termination-log"],
        "resources": {"limits": {names.GPU: "1"} | ({} if whole else {names.MEMORY: _SHARE})},
    }
    pod = {
        "metadata": {
            "generateName": "gpuctl-probe-",
            "labels": labels_of("probe"),
            "annotations": {} if uncut else {names.MIG: "auto"},
        },
        "spec": {
            "schedulerName": names.SCHEDULER,
            "restartPolicy": "Never",
            "affinity": {"nodeAffinity": required},
            "tolerations": [{"operator": "Exists"}],
            "containers": [container],
        },
    }
    if cards[0].by_dra:
        resource_claims.write_references(pod, resource_claims.new_name(), ["probe"])
    return made_harmless(pod)


async def _outcome(client: Client, path: str, node: str, timeout_s: float) -> _Outcome:
    holdup = "no scheduler has looked at it; see `gpuctl status`"

    async def finished() -> _Outcome | None:
        nonlocal holdup
        raw = await client.get(path, Json)
        pod = typed(raw, Pod, "the probe pod")
        states = [status.state for status in pod.status.container_statuses]
        details = [each for state in states for each in (state.waiting, state.terminated) if each]
        said = [f"{each.reason} {each.message}".strip() for each in details]
        said += [each.message for each in pod.status.conditions if each.status == "False"]
        if pod.spec.node_name:
            holdup = "its kubelet has not started it"
        holdup = next(filter(None, [raw.get("status", {}).get("message"), *said]), holdup)
        if pod.status.phase == "Failed":
            raise RunError(f"the probe pod failed on {node}: {holdup}")
        return _Outcome(pod, details[0].message) if pod.terminal and details else None

    try:
        return await wait_for(finished, timeout_s, f"the probe pod on {node}")
    except GaveUp as error:
        raise RunError(f"{error}: {holdup}") from error


def _verdict(node: str, outcome: _Outcome, cards: tuple[Card, ...]) -> str:
    def seen(key: str) -> list[str]:
        return re.findall(f"^{key}=(.+)$", outcome.report, re.MULTILINE)

    grants = read_record(outcome.pod) or ()
    card = next((card for card in cards for grant in grants if grant.uuid == card.uuid), None)
    if card is None:
        raise RunError(f"the probe pod ran on {node} with no card booked; see `gpuctl audit`")
    memory, libraries, devices = seen("memory"), seen("library"), seen("device")
    faults = {
        f"no {_LIBRARY}": not libraries,
        f"no {_UVM}, without which CUDA cannot start": not seen("uvm"),
        f"{counted(len(devices), 'device node')} for its one card": len(devices) != 1,
        f"no {variables.MEMORY} of {grants[0].memory_mib}": memory != [str(grants[0].memory_mib)],
    }
    if found := [words for words, holds in faults.items() if holds]:
        raise RunError(
            f"the probe pod on {node} got GPU {card.index}, but saw {' and '.join(found)}; "
            "run `gpuctl doctor` on that node"
        )
    share = f"{memory[0]} MiB of GPU {card.index}"
    return f"{node} works: a pod got {share}, {devices[0]} and {libraries[0]}"
