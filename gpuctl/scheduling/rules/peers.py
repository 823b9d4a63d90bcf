"""Which booked pods a selector matches, found through their labels and then kept up to date."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from gpuctl.core.ledger.ledger import Ledger
from gpuctl.objects.selectors import SelectorIndex
from gpuctl.scheduling.rules.catalog import Catalog
from gpuctl.scheduling.rules.facts import Facts, Term
from gpuctl.scheduling.rules.nodes import Nodes
from gpuctl.scheduling.rules.tallies import Tally

_NAME_LABEL = "kubernetes.io/metadata.name"
_MOST_QUERIES = 32_768
_Members = dict[str, dict[str, str]]
"""By namespace, then by UID: the node."""


def selects(catalog: Catalog, term: Term, pod: Facts, *, incoming: bool) -> bool | None:
    """Whether the term is about the pod. None if that depends on a Namespace that is not known.

    `incoming` says that the term is of the pod being placed. In Kubernetes 1.34 such a term is
    also tried on an empty set of namespace labels, so one with only `NotIn` or `DoesNotExist`
    selects every namespace (`mergeAffinityTermNamespacesIfNotEmpty` changes a copy):
    https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/scheduler/framework/plugins/interpodaffinity/plugin.go
    """
    by_label = term.namespace_selector
    if pod.namespace in term.namespaces:
        return term.selector.matches(pod.labels)
    if by_label is None or not term.selector.matches(pod.labels):
        return False
    if incoming and by_label.matches({}):
        return True
    namespace = catalog.namespaces.get(pod.namespace)
    if namespace is not None or catalog.namespaces.complete:
        labels = namespace.metadata.labels if namespace else {}
        return by_label.matches(labels | {_NAME_LABEL: pod.namespace})
    by_name = [each for each in by_label.requirements if each.key == _NAME_LABEL]
    if not all(each.accepts(pod.namespace) for each in by_name):
        return False
    return True if len(by_name) == len(by_label.requirements) else None


class Query(Struct, frozen=True, cache_hash=True):
    """The pods that all of some terms of the pod being placed select."""

    terms: tuple[Term, ...]
    skips_terminating: bool = False

    def matches(self, catalog: Catalog, pod: Facts) -> bool | None:
        """None if it is not known."""
        if pod.terminating and self.skips_terminating:
            return False
        outcome: bool | None = True
        for term in self.terms:
            selected = selects(catalog, term, pod, incoming=True)
            if selected is False:
                return False
            outcome = outcome and selected
        return outcome


class Matches(Struct):
    """The booked pods that a query selects, and those that it may select."""

    certain: Tally
    doubtful: Tally


class Peers:
    """An index of all booked pods, made only once a pod with such a rule is judged."""

    def __init__(
        self, ledger: Ledger, nodes: Nodes, catalog: Catalog, pods: Mapping[str, Facts]
    ) -> None:
        self._nodes, self._catalog, self._pods = nodes, catalog, pods
        self._all: _Members = {}
        self._by_label: dict[tuple[str, str], _Members] = {}
        self._matches: dict[Query, Matches] = {}
        self._queries: SelectorIndex[Query] = SelectorIndex()
        for booking in ledger.bookings():
            if pod := pods.get(booking.uid):
                self.change(booking.uid, pod, booking.node, 1)

    def forget_queries(self) -> None:
        """They are answered afresh when next asked."""
        self._matches, self._queries = {}, SelectorIndex()

    def change(self, uid: str, pod: Facts, node: str, step: int) -> None:
        """A pod came (1) or went (-1)."""
        namespace, by_label = pod.namespace, self._by_label
        if step > 0:
            self._all.setdefault(namespace, {})[uid] = node
            for label in pod.labels.items():
                try:
                    by_label[label][namespace][uid] = node
                except KeyError:
                    by_label.setdefault(label, {})[namespace] = {uid: node}
        else:
            _leave(self._all, namespace, uid)
            for label in pod.labels.items():
                _leave(by_label[label], namespace, uid)
                if not by_label[label]:
                    del by_label[label]
        for query in self._queries.candidates(namespace, pod.labels):
            self._count(query, self._matches[query], uid, node, step)

    def matching(self, query: Query) -> Matches:
        matches = self._matches.get(query)
        if matches is None:
            if len(self._matches) >= _MOST_QUERIES:
                self.forget_queries()
            matches = self._matches[query] = Matches(Tally(self._nodes), Tally(self._nodes))
            term = query.terms[0]
            namespaces = term.namespaces if term.namespace_selector is None else None
            self._queries.add(query, term.selector, namespaces)
            for members in self._candidates(term, namespaces):
                for uid, node in members.items():
                    self._count(query, matches, uid, node, 1)
        return matches

    def _count(self, query: Query, matches: Matches, uid: str, node: str, step: int) -> None:
        outcome = query.matches(self._catalog, self._pods[uid])
        if outcome is not False:
            (matches.certain if outcome else matches.doubtful).change(uid, node, step)

    def _candidates(self, term: Term, namespaces: Iterable[str] | None) -> list[dict[str, str]]:
        """The fewest pods, by any one of the term's labels, that include all that it selects."""

        def within(members: _Members) -> list[dict[str, str]]:
            names = members if namespaces is None else sorted(namespaces)
            return [members[name] for name in names if name in members]

        choices = [
            [
                found
                for value in dict.fromkeys(each.values)
                for found in within(self._by_label.get((each.key, value), {}))
            ]
            for each in term.selector.requirements
            if each.operator == "In"
        ]
        return min(choices or [within(self._all)], key=lambda choice: sum(map(len, choice)))


def _leave(members: _Members, namespace: str, uid: str) -> None:
    del members[namespace][uid]
    if not members[namespace]:
        del members[namespace]
