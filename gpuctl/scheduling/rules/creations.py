"""Which of the pods that do not exist yet the API server would refuse to create."""

import contextlib
from collections import defaultdict

from msgspec import Struct

from gpuctl.core.model.refusal import Code, Refusal
from gpuctl.errors import InputError
from gpuctl.objects import names
from gpuctl.objects.admission import ResourceQuota
from gpuctl.objects.pods import Pod
from gpuctl.objects.storage import Claim
from gpuctl.scheduling.rules import limit_ranges
from gpuctl.scheduling.rules.admission import Admission
from gpuctl.scheduling.rules.amounts import thousandths
from gpuctl.scheduling.rules.facts import Facts
from gpuctl.scheduling.rules.holdings import read_demand
from gpuctl.scheduling.rules.quotas import Account, Usage, claim_usage, pod_usage
from gpuctl.scheduling.rules.storage import Storage
from gpuctl.scheduling.rules.verdict import Unknown

_UNKNOWN_RUNTIME = Unknown("runtime class", "kubectl get runtimeclasses -o json")
_UNKNOWN_QUOTA = Unknown("resource quota", "kubectl create --dry-run=server -f POD.yaml")


class Outcome(Struct, frozen=True):
    """Admission's answer to one pod."""

    refusal: Refusal | None = None
    unknown: tuple[Unknown, ...] = ()


class _Book:
    """The pods of one namespace that has quotas."""

    def __init__(self) -> None:
        self.existing: dict[str, Usage] = {}
        self.gone: list[Usage] = []
        self.new: dict[str, list[Usage]] = {}
        self.account: Account | None = None
        """None until it is needed, and after any change but the arrival of a new pod."""
        self.refused: dict[str, str | None] = {}


class Creations:
    """New pods use up a quota in the order in which they are set, even those that find no node."""

    def __init__(self, storage: Storage, admission: Admission) -> None:
        self._storage, self._catalog, self._admission = storage, storage.catalog, admission
        self._outcomes: dict[str, Outcome] = {}  # those that do not depend on other pods
        self._books: defaultdict[str, _Book] = defaultdict(_Book)
        self._last: tuple[Pod, tuple[Usage, Pod]] | None = None

    def copy_from(self, other: "Creations") -> None:
        self._outcomes = dict(other._outcomes)
        for namespace, theirs in other._books.items():
            book = self._books[namespace]
            book.existing, book.gone = dict(theirs.existing), list(theirs.gone)
            book.new = dict(theirs.new)

    def forget_accounts(self) -> None:
        """A quota or a claim changed."""
        self._last = None
        for book in self._books.values():
            book.account = None

    def set_pod(self, pod: Pod, facts: Facts) -> None:
        exists = facts.bound or bool(pod.metadata.uid)
        if self._outcomes:
            self._outcomes.pop(pod.uid, None)
        with contextlib.suppress(InputError):  # reading the request reports a bad amount
            if not exists:
                self._add_new(pod, facts)
            elif facts.namespace in self._catalog.quotas.by_namespace:
                book = self._books[facts.namespace]
                book.new.pop(pod.uid, None)
                book.existing[pod.uid], book.account = self._counted(pod)[0], None

    def remove_pod(self, uid: str, namespace: str) -> None:
        self._outcomes.pop(uid, None)
        if book := self._books.get(namespace):
            if usage := book.existing.pop(uid, None):
                book.gone.append(usage)
            book.new.pop(uid, None)
            book.account = None

    def of(self, uid: str, namespace: str) -> Outcome | None:
        """None if admission has nothing to say of the pod."""
        outcome, book = self._outcomes.get(uid), self._books.get(namespace)
        if book is None or uid not in book.new:
            return outcome
        if book.account is None:
            claims = [self._claim_usage(each) for each in self._catalog.claims.within(namespace)]
            quotas = self._catalog.quotas.within(namespace)
            book.account = Account(quotas, [*book.existing.values(), *claims], book.gone)
            book.refused = {each: book.account.charge(book.new[each]) for each in book.new}
        why = book.refused[uid]
        return Outcome(Refusal(code=Code.QUOTA, subject=why)) if why else outcome

    def _add_new(self, pod: Pod, facts: Facts) -> None:
        namespace, catalog = facts.namespace, self._catalog
        quotas, ranges = catalog.quotas.within(namespace), catalog.limit_ranges.within(namespace)
        refusal, unknown = None, []
        if name := pod.spec.runtime_class_name:
            if not catalog.runtime_classes.listed:
                unknown.append(_UNKNOWN_RUNTIME)
            elif why := self._runtime_problem(pod, name):
                refusal = Refusal(code=Code.RUNTIME_CLASS, subject=why)
        if not refusal and (quotas or ranges):
            usage, counted = self._counted(pod)
            claims = [
                use.template
                for use in (facts.mounts.claims if facts.mounts else ())
                if use.template and not catalog.claims.get(use.name, namespace)
            ]
            if ranges and (why := next(limit_ranges.breaches(counted, claims, ranges), None)):
                refusal = Refusal(code=Code.LIMIT_RANGE, subject=why)
            elif self._is_translated(namespace, usage, quotas):
                unknown.append(_UNKNOWN_QUOTA)
            if quotas and not refusal:
                self._charge(namespace, pod.uid, [usage, *map(self._claim_usage, claims)])
        if refusal or unknown:
            self._outcomes[pod.uid] = Outcome(refusal, tuple(unknown))

    def _charge(self, namespace: str, uid: str, usages: list[Usage]) -> None:
        book = self._books[namespace]
        if uid not in book.new and book.account is not None:
            book.refused[uid] = book.account.charge(usages)
        elif book.new.get(uid) != usages:
            book.account = None
        book.new[uid] = usages

    def _counted(self, pod: Pod) -> tuple[Usage, Pod]:
        """Replicas come in a row, and share the answer."""
        last, metadata = self._last, pod.metadata
        if (
            last is None
            or last[0].spec is not pod.spec
            or (last[0].metadata.annotations, last[0].metadata.uid)
            != (metadata.annotations, metadata.uid)
        ):
            counted = pod if metadata.uid else self._admission.as_counted(pod)
            usage = pod_usage(counted)
            if counted.names_gpuctl:
                usage.amounts |= self._admission.holdings.of(read_demand(counted))
            last = self._last = pod, (usage, counted)
        return last[1]

    def _claim_usage(self, claim: Claim) -> Usage:
        return claim_usage(self._storage.class_name(claim), thousandths({"": claim.size})[""])

    def _is_translated(self, namespace: str, usage: Usage, quotas: list[ResourceQuota]) -> bool:
        """Whether a GPU quota would also count amounts that the webhook's translation writes."""
        gpus = tuple(f"requests.{prefix}" for prefix in names.GPU_RESOURCE_PREFIXES)
        return (
            self._admission.translates(namespace)
            and any(names.is_foreign_gpu(name.removeprefix("requests.")) for name in usage.amounts)
            and any(name.startswith(gpus) for quota in quotas for name in quota.spec.hard)
        )

    def _runtime_problem(self, pod: Pod, name: str) -> str | None:
        runtime = self._catalog.runtime_classes.get(name)
        if runtime is None:
            return f"there is no RuntimeClass {name}"
        own = pod.spec.node_selector or {}
        for key, value in runtime.scheduling.node_selector.items():
            if own.get(key, value) != value:
                return f"{name} selects {key}={value}, and the pod {key}={own[key]}"
        if thousandths(pod.spec.overhead or {}) != thousandths(runtime.overhead.pod_fixed):
            return f"the pod's overhead is not that of {name}; remove spec.overhead"
        return None
