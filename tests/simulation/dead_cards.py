"""Cards that die, with the agent's reports of them, and the real controller that acts on those."""

from gpuctl.controller.dead_cards import DeadCards, Pace
from gpuctl.kube.events import Events
from gpuctl.objects.gpupods import CARD_FAULT, Eviction, GpuPod
from gpuctl.objects.meta import Loose, typed
from tests.server.rig import GPUNODES
from tests.testbed import auditor
from tests.virtual_time import now_s


class CardFaults:
    def __init__(self, world):
        self._world, self._api, self._pace, self._dead = world, world.api, Pace(), {}
        self._controller = DeadCards(
            world.api,
            Events(world.api, "gpuctl-controller"),
            self._pace,
            lambda: world.oracle.changed(now_s()),
        )
        self.run = self._controller.queue.run

    def kill(self, node, index):
        """Returns the card's UUID, if there is such a card."""
        if (gpunode := self._api.objects.get(f"{GPUNODES}/{node}")) is None:
            return None
        cards = gpunode["status"]["devices"]
        self._dead[uuid := cards[index % len(cards)]["uuid"]] = node
        self._report(node)
        return uuid

    def mend(self, node, uuid):
        self._dead.pop(uuid, None)
        self._report(node)

    def mend_all(self):
        for uuid, node in list(self._dead.items()):
            self.mend(node, uuid)

    def see(self, pod):
        if self._dead:
            self._report_pod(pod)

    def _report(self, node):
        path = f"{GPUNODES}/{node}"
        cards = self._api.objects[path]["status"]["devices"]
        judged = [card | {"healthy": card["uuid"] not in self._dead} for card in cards]
        self._api.change(path, {"status": {"devices": judged}})
        for each in self._world.all(GPUNODES):
            self._pace.set_gpunode(typed(each, Loose, ""))
        for pod in self._api.pods.values():
            self._report_pod(pod)

    def _report_pod(self, pod):
        metadata, held = pod["metadata"], auditor.record_of(pod).values()
        is_hit = any(device["uuid"] in self._dead for devices in held for device in devices)
        report = GpuPod(
            namespace=metadata["namespace"],
            name=metadata["name"],
            pod_uid=metadata["uid"],
            node=pod["spec"].get("nodeName", ""),
            eviction=Eviction(CARD_FAULT, "Its card has failed") if is_hit else None,
        )
        self._controller.set_report(metadata["uid"], report)
