"""Giving a manifest's pods the limits that their claims of the class `gpuctl.io` stand for."""

from collections.abc import Iterable

from gpuctl.core.model.inventory import Node
from gpuctl.errors import InputError
from gpuctl.inputs.dump import BrokenPod
from gpuctl.objects import names
from gpuctl.objects.dialects import Context
from gpuctl.objects.dialects.dra import own_class
from gpuctl.objects.dialects.dra.cluster import SYSTEM, Cluster
from gpuctl.objects.pods import Pod
from gpuctl.objects.resource_claims import is_gpuctls


class OwnClaims:
    """Does what the webhook would. Show it the pods in the order in which they would be made."""

    def __init__(self, context: Context, nodes: Iterable[Node]) -> None:
        self._cluster = context.once(SYSTEM, Cluster)
        self._kinds = {own_class.CardKind.of(card) for node in nodes for card in node.cards}
        leaving = {pod.uid for pod in context.pods if pod.metadata.deletion_timestamp}
        self._first_users = {
            key: next((uid for uid in uids if uid not in leaving), None)
            for key, uids in self._cluster.users.items()
        }

    def admit(self, pod: Pod) -> Pod:
        if pod.spec.node_name or (pod.metadata.uid and names.CLAIMS in pod.metadata.annotations):
            return pod
        made = {each.name for each in pod.spec.resource_claims if is_gpuctls(each)}
        uses = [use for use in self._cluster.uses(pod) if use.name not in made]
        own = {use.name: use.claim for use in uses if use.claim and own_class.is_own(use.claim)}
        if not own:
            return pod
        try:
            if pod.metadata.uid:
                raise InputError(own_class.TOO_LATE.format(next(iter(own))))
            for use in uses:
                if use.name in own and self._first_users.get(use.key) not in (None, pod.uid):
                    raise InputError(own_class.SHARED.format(use.key.partition("/")[2]))
            return own_class.with_limits(pod, own_class.limits_for(pod, own, self._kinds))
        except InputError as error:
            return BrokenPod(pod.metadata, pod.spec, problem=str(error), mentions_gpu=True)
