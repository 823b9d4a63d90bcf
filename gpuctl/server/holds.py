"""Holding a pod's cards from filter until bind."""

import math

from gpuctl.core.ledger.overbooking import overbookings
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.request import Shape
from gpuctl.objects.pods import Pod
from gpuctl.scheduling.pods import Assumed, PodState, Stage
from gpuctl.scheduling.queues import Bound
from gpuctl.scheduling.state import ClusterState

# Between filter and bind, kube-scheduler waits this long for a pod's volumes to be made:
# https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/scheduler/apis/config/v1/defaults.go
VOLUME_BINDING_S = 600.0


def claim_names(pod: Pod) -> list[str]:
    """The PersistentVolumeClaims that the pod mounts, those of ephemeral volumes included."""
    return [
        claim.claim_name if claim else f"{pod.metadata.name}-{volume.name}"
        for volume in pod.spec.volumes
        if (claim := volume.persistent_volume_claim) or volume.ephemeral
    ]


class Holds:
    """Makes holds, and says whether one can still be trusted."""

    def __init__(self, state: ClusterState, hold_s: float) -> None:
        self._state, self.hold_s = state, hold_s

    def hold(self, manifest: Pod, booking: Booking, stage: Stage = Stage.HELD) -> None:
        state = self._state
        waits_for_volumes = stage is Stage.HELD and any(claim_names(manifest))
        deadline_s = state.now_s() + self.hold_s + VOLUME_BINDING_S * waits_for_volumes
        deadline_s = math.inf if stage is Stage.GATHERED else deadline_s  # its group has one
        basis = state.ledger.node(booking.node), _shape(state.pods[booking.uid])
        state.assume(Assumed(stage, booking, deadline_s, basis=basis))

    def valid(self, pod: PodState) -> Booking | None:
        """The cards held for the pod, if nothing that they were chosen by has changed since."""
        held = pod.assumed
        if held is None or pod.manifest is None or held.stage is Stage.RESERVED:
            return None
        node = self._state.ledger.books(held.booking.node)
        if held.basis != (node.node, _shape(pod)) or node.unsettled:
            return None
        own = {grant.uuid for grant in held.booking.grants}
        if any(each.uuid in own for each in overbookings(node)):
            return None
        return None if self._state.queues.passed(held.booking, Bound.LIMIT) else held.booking


def _shape(pod: PodState) -> Shape | None:
    return pod.request.shape if pod.request else None
