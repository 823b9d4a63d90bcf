"""The replicas of each service that hold cards, or have some reserved."""

from collections.abc import Mapping

from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.reservations import Owner


class Replicas:
    """`ClusterState` keeps it."""

    def __init__(self, pods: Mapping[str, PodState]) -> None:
        self._pods = pods
        self.by_service: dict[Owner, set[str]] = {}
        """Their UIDs."""
        self._service_of: dict[str, Owner] = {}

    def follow(self, pod: PodState) -> None:
        uid, service = pod.uid, pod.service if pod.service and pod.booking else None
        if service == self._service_of.get(uid):
            return
        if old := self._service_of.pop(uid, None):
            self.by_service[old].remove(uid)
            if not self.by_service[old]:
                del self.by_service[old]
        if service:
            self._service_of[uid] = service
            self.by_service.setdefault(service, set()).add(uid)

    def outgoing(self, uid: str) -> list[str]:
        """The UIDs of the older replicas that a rollout is replacing with this pod."""
        pod = self._pods.get(uid)
        if pod is None or pod.service is None or pod.owner_kind != "ReplicaSet":
            return []
        others = map(self._pods.__getitem__, self.by_service.get(pod.service, ()))
        old = (p for p in others if p.owner_name != pod.owner_name and p.held)
        return sorted(p.uid for p in old if p.created_s <= pod.created_s)
