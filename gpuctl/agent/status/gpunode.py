"""What the agent tells the cluster about its node: the GpuNode, the totals and the heartbeat."""

import asyncio
import math
from collections.abc import Iterable, Sequence
from typing import cast

from gpuctl.agent.devices.routes import Choice
from gpuctl.agent.status.offer import HandOffState
from gpuctl.agent.tenants import amount
from gpuctl.config.agent import AgentSettings
from gpuctl.core.model.booking import peak
from gpuctl.core.model.inventory import FULL_COMPUTE, Card
from gpuctl.kube import paths
from gpuctl.kube.client import STRATEGIC_PATCH, Client, tolerate
from gpuctl.kube.lease import create_in_namespace
from gpuctl.objects import names
from gpuctl.objects.cordons import encode_cordons, kept_cordons
from gpuctl.objects.meta import Json, Loose, micro_time, second_time, without_nulls
from gpuctl.objects.pods import Pod
from gpuctl.objects.quantity import MIB, rounded_up
from gpuctl.objects.records import lacks_record

# The API server checks that an amount is whole by taking it in thousandths, in 64 bits.
_LARGEST_TOTAL = 2**52


def totals(cards: Sequence[Card], pods: Iterable[Pod], *, slots: bool = False) -> dict[str, int]:
    """The Node's memory and compute: those of its cards, or what its pods request if that is more.

    With `slots`, also the count that a device plugin would otherwise advertise.

    A restarting kubelet kills pods that no longer fit. A pod that was neither booked nor admitted
    is left out, so that the kubelet rejects one that asks for more than there is.
    """
    have = {
        names.MEMORY: sum(card.memory_mib for card in cards) * MIB,
        names.COMPUTE: len(cards) * FULL_COMPUTE,
    } | ({names.GPU: sum(card.slots for card in cards)} if slots else {})
    asked = dict.fromkeys(have, 0)
    for pod in pods:
        for resource in have if pod.status.start_time or not lacks_record(pod) else ():
            asked[resource] += peak([(role, amount(c, resource)) for role, c in pod.containers()])
    return {
        resource: max(have[resource], min(asked[resource], _LARGEST_TOTAL)) for resource in have
    }


def route_status(delivery: Choice, hand_off: HandOffState) -> Json:
    """The fields of a GpuNode's status that say how containers get their cards."""
    return {
        "delivery": delivery.route or "none",
        "deliveryMessage": "; ".join(filter(None, (delivery.evidence, delivery.problem))),
        "handOff": hand_off.current,
        "switchingTo": hand_off.switching_to or None,
        "handOffRefusal": hand_off.refusal or None,
    }


class Publisher:
    """Writes the node's objects, only where the watched copy differs, so a loss is put back."""

    def __init__(self, settings: AgentSettings, client: Client) -> None:
        self._settings, self._client, self._name = settings, client, settings.node_name
        self._last_seen: Loose | None = None
        self._beat_at = -math.inf

    async def gpunode(self, node: Loose, current: Loose | None, status: Json) -> None:
        """Create the GpuNode if it is missing, and make the agent's part of its status current."""
        if current is None:
            with tolerate(409):
                await self._client.post(paths.gpunodes(), self._new_gpunode(node))
        self._last_seen = current or self._last_seen
        if current is None or any(current.status.get(key) != status[key] for key in status):
            await self._client.patch(f"{paths.gpunodes(self._name)}/status", {"status": status})

    def _new_gpunode(self, node: Loose) -> Json:
        """It has the cordons that the last one had, before a loss or a `node release`."""
        if last := self._last_seen:
            annotations = {k: v for k, v in last.metadata.annotations.items() if names.PREFIX in k}
            body: Json = {"metadata": {"annotations": annotations}, "spec": last.spec}
        elif (kept := kept_cordons(node)).cards:
            body = cast(Json, without_nulls(encode_cordons(kept, ())))
        else:
            body = {"metadata": {}, "spec": {}}
        body["metadata"]["name"] = self._name
        return {"apiVersion": names.API_VERSION, "kind": "GpuNode"} | body

    async def node_totals(self, node: Loose, wanted: dict[str, int]) -> None:
        """Write the totals. Allocatable would trail capacity by seconds, so both are written."""
        fields = ("capacity", "allocatable")
        if any(
            rounded_up(node.status.get(field, {}).get(resource, 0)) != total
            for field in fields
            for resource, total in wanted.items()
        ):
            amounts = {
                resource: f"{total // MIB}Mi" if total and not total % MIB else str(total)
                for resource, total in wanted.items()
            }
            patch = {"status": dict.fromkeys(fields, amounts)}
            await self._client.patch(f"{paths.nodes(self._name)}/status", patch)

    async def node_condition(self, node: Loose, dead: Sequence[str]) -> None:
        """Tell repair tools of the dead cards, which are in words. As for them, True is bad."""
        wanted = {
            "type": names.NODE_CONDITION,
            "status": str(bool(dead)),
            "reason": "CardFailed" if dead else "NoCardFailed",
            "message": "; ".join(dead) or "No card needs a reset",
        }
        conditions = node.status.get("conditions") or ()
        old: Json = next((each for each in conditions if each.get("type") == wanted["type"]), {})
        if wanted.items() <= old.items():
            return
        now = second_time()
        since = old.get("lastTransitionTime") if old.get("status") == wanted["status"] else now
        times = {"lastHeartbeatTime": now, "lastTransitionTime": since}
        patch = {"status": {"conditions": [wanted | times]}}
        await self._client.patch(f"{paths.nodes(self._name)}/status", patch, STRATEGIC_PATCH)

    async def heartbeat(self) -> None:
        """Renew the Lease if it is due. Call it after `gpunode`, as it vouches for that."""
        if asyncio.get_running_loop().time() - self._beat_at < self._settings.heartbeat_seconds:
            return
        namespace, name = self._settings.namespace, names.heartbeat_lease(self._name)
        lease: Json = {
            "metadata": {"name": name, "labels": {names.HEARTBEAT_LABEL: "true"}},
            "spec": {"holderIdentity": self._name, "renewTime": micro_time()},
        }
        began, renewed = asyncio.get_running_loop().time(), False
        with tolerate(404):
            renewed = bool(await self._client.patch(paths.leases(namespace, name), lease))
        if not renewed:
            await create_in_namespace(self._client, namespace, paths.leases(namespace), lease)
        self._beat_at = began

    async def resign(self) -> None:
        """Give up the Lease, so that the controller need not wait out the grace period."""
        path = paths.leases(self._settings.namespace, names.heartbeat_lease(self._name))
        with tolerate(404):
            await self._client.patch(path, {"spec": {"holderIdentity": ""}})
