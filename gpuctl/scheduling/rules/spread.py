"""Topology spread constraints that say DoNotSchedule.

https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/scheduler/framework/plugins/podtopologyspread/filtering.go
"""

from gpuctl.core.model.constraints import Constraints
from gpuctl.core.model.refusal import Code
from gpuctl.scheduling.rules.facts import Facts, PeerRules, SpreadRule
from gpuctl.scheduling.rules.nodes import Nodes
from gpuctl.scheduling.rules.peers import Peers, Query
from gpuctl.scheduling.rules.tallies import Domains, Tally
from gpuctl.scheduling.rules.verdict import Findings
from gpuctl.text import counted


def judge_spread(
    found: Findings, nodes: Nodes, peers: Peers, pod: Facts, own: PeerRules, rule: SpreadRule
) -> None:
    """A domain is closed if the pod would put it more than `max_skew` ahead of the emptiest."""
    key, selector = rule.term.topology_key, rule.term.selector
    column, domains = nodes.label(key), _domains(nodes, own, rule)
    found.bar(Code.TOPOLOGY_SPREAD, column.absent, f"the node has no label {key}")
    if selector.requirements:
        tally = peers.matching(Query((rule.term,), skips_terminating=True)).certain
    else:
        tally = Tally(nodes)  # here alone, an empty selector counts no pod
    if not tally.by_node:
        return
    counts, too_few = tally.counts(domains), len(domains.used) < max(rule.min_domains, 1)
    fewest = 0 if too_few else counts.take(domains.used).min().item()
    most = fewest + rule.max_skew - selector.matches(pod.labels)

    def why(row: int) -> str:
        number = column.numbers[row]
        floor = (
            f"there are fewer than its minDomains of {rule.min_domains}"
            if too_few
            else f"the emptiest has {fewest}"
        )
        return (
            f"{key}={column.values[number]} has {counted(counts[number], 'such pod')} "
            f"({selector}), {floor}, and maxSkew is {rule.max_skew}"
        )

    found.bar(Code.TOPOLOGY_SPREAD, (counts > most).take(column.numbers), why)


def _domains(nodes: Nodes, own: PeerRules, rule: SpreadRule) -> Domains:
    """A node counts if it has the keys of all the pod's constraints, and meets the policies."""
    key, constraints = rule.term.topology_key, own.constraints or Constraints()
    keys = tuple([each.term.topology_key for each in own.spread])

    def make() -> Domains:
        rows = nodes.filled(True)
        for each in keys:
            rows &= ~nodes.label(each).absent
        if rule.honors_affinity:
            rows &= nodes.selected(constraints)
        if rule.honors_taints:
            rows &= nodes.tolerated(constraints)
        return Domains(nodes, key, rows)

    return nodes.memo((key, keys, constraints, rule.honors_affinity, rule.honors_taints), make)
