"""The scheduler's state, fed with plain API objects and asked node by node."""

from gpuctl.core.allocator.placement import rank
from gpuctl.core.model.booking import Booking, Placement
from gpuctl.core.policies import make_policy
from gpuctl.objects.meta import typed
from gpuctl.objects.nodes import NodeObject, read_host
from gpuctl.objects.pods import Pod
from gpuctl.scheduling.actions.fit import fit
from gpuctl.scheduling.admit import judge
from gpuctl.scheduling.pods import Assumed
from gpuctl.scheduling.ranks import workload_of
from gpuctl.scheduling.rules import KINDS
from gpuctl.scheduling.state import ClusterState

_POLICY = make_policy("binpack")


class Model:
    """`complete` says, as a watch does and a dump does not, that no kind was left out."""

    def __init__(self, *objects, complete=False, state=None):
        self.state = state or ClusterState()
        self.rules = self.state.rules
        for each in KINDS if complete else ():
            self.rules.mark_complete(each.kind)
        for each in objects:
            self.add(each)

    def add(self, item):
        """Returns a pod's UID."""
        kind = item["kind"]
        if kind == "Pod":
            pod = typed(item, Pod, kind)
            self.state.set_pod(pod if pod.spec.node_name else self.rules.admit(pod))
            return pod.uid
        if kind == "Node":
            self.state.set_node(read_host(typed(item, NodeObject, kind)))
        else:
            self.rules.set_object(kind, item)
        return None

    def roomy_nodes(self, uid, excluded=None):
        """The nodes that have room for the pod, and that meet its selectors and tolerations."""
        ledger, request = self.state.ledger, self.state.pods[uid].request
        names = [node.name for node in ledger.nodes()]
        return sorted(name for name, _ in rank(ledger, request, names, _POLICY, excluded=excluded))

    def open_nodes(self, uid):
        """Those that would take it. Gates and admission refuse before any node is looked at."""
        if isinstance(judge(self.state, self.state.pods[uid].request, None), Placement):
            nodes = self.roomy_nodes(uid, self.rules.judge(uid).excluded)
            assert nodes
            return nodes
        return []

    def direct_node(self, uid):
        """The node of its Binding, as the cycle finds it and the binder lets it pass."""
        workload = workload_of(self.state, self.state.pods[uid])
        plan = workload and fit(self.state, workload, None, None)
        is_sure = plan and not any(each.command for each in plan.unknown.get(uid, ()))
        return plan.bookings[0].node if is_sure else None

    def put(self, uid, node):
        booking = Booking.of(self.state.pods[uid].request, Placement(node, ()))
        self.state.assume(Assumed(booking))
