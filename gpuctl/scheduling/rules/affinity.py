"""Required pod affinity and anti-affinity, of the pod being placed and of those already there.

https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/scheduler/framework/plugins/interpodaffinity/filtering.go
"""

from functools import partial

from gpuctl.core.model.refusal import Code
from gpuctl.objects.selectors import SelectorIndex
from gpuctl.scheduling.rules.catalog import Catalog
from gpuctl.scheduling.rules.facts import Facts, Term
from gpuctl.scheduling.rules.nodes import Nodes
from gpuctl.scheduling.rules.peers import Peers, Query, selects
from gpuctl.scheduling.rules.tallies import Domains, Holders, Tally
from gpuctl.scheduling.rules.verdict import Findings, Unknown

_NAMESPACES = "kubectl get namespaces -o json"
_UNKNOWN_AFFINITY = Unknown("pod affinity", _NAMESPACES)
_UNKNOWN_ANTI_AFFINITY = Unknown("pod anti-affinity", _NAMESPACES)


def judge_affinity(
    found: Findings, nodes: Nodes, catalog: Catalog, peers: Peers, pod: Facts, query: Query
) -> None:
    """Only a pod that all the terms select counts, for any of them."""
    matches, itself = peers.matching(query), query.matches(catalog, pod)
    keys = [term.topology_key for term in query.terms]
    alone = not any(matches.certain.counts(Domains.of(nodes, key)).any() for key in keys)
    in_doubt = bool(matches.doubtful.by_node) or (alone and itself is None)
    if in_doubt:
        found.doubt(_UNKNOWN_AFFINITY)
    for term in query.terms:
        key = term.topology_key
        found.bar(Code.POD_AFFINITY, nodes.label(key).absent, f"the node has no label {key}")
        # The first of a set of pods that want each other may go anywhere.
        if not in_doubt and not (alone and itself):
            why = partial(_none_beside, term)
            found.bar(Code.POD_AFFINITY, ~matches.certain.beside(key), why)


def judge_anti_affinity(found: Findings, peers: Peers, term: Term) -> None:
    matches = peers.matching(Query((term,)))
    if matches.doubtful.by_node:
        found.doubt(_UNKNOWN_ANTI_AFFINITY)
    if matches.certain.by_node:
        rows = matches.certain.beside(term.topology_key)
        found.bar(Code.POD_ANTI_AFFINITY, rows, partial(_avoided, term, matches.certain))


class Repellers:
    """The anti-affinity terms of booked pods, which bind a newcomer that has no rule itself."""

    def __init__(self, nodes: Nodes, catalog: Catalog) -> None:
        self._catalog = catalog
        self._holders: Holders[Term] = Holders(nodes)
        self._index: SelectorIndex[Term] = SelectorIndex()

    def change(self, term: Term, uid: str, node: str, step: int) -> None:
        """A pod with the term came (1) or went (-1)."""
        if not self._holders.change(term, uid, node, step):
            return
        if step > 0:
            namespaces = term.namespaces if term.namespace_selector is None else None
            self._index.add(term, term.selector, namespaces)
        else:
            self._index.remove(term)

    def of(self, pod: Facts) -> dict[Term, bool | None]:
        """The terms that select the pod (True) or may (None)."""
        return {
            term: outcome
            for term in self._index.candidates(pod.namespace, pod.labels)
            if (outcome := selects(self._catalog, term, pod, incoming=False)) is not False
        }

    def judge(self, found: Findings, terms: dict[Term, bool | None]) -> None:
        for term, certain in terms.items():
            if certain:
                tally = self._holders.tallies[term]
                rows = tally.beside(term.topology_key)
                found.bar(Code.POD_ANTI_AFFINITY, rows, partial(_repelled, term, tally))
            else:
                found.doubt(_UNKNOWN_ANTI_AFFINITY)


def _none_beside(term: Term, row: int) -> str:
    return f"no pod that it needs ({term.selector}) has the same {term.topology_key}"


def _avoided(term: Term, tally: Tally, row: int) -> str:
    other = tally.one_beside(term.topology_key, row)
    return f"it avoids {other} ({term.selector}), which has the same {term.topology_key}"


def _repelled(term: Term, tally: Tally, row: int) -> str:
    other = tally.one_beside(term.topology_key, row)
    return f"{other} allows no such pod ({term.selector}) with the same {term.topology_key}"
