"""What each queue, namespace and user has had of the cards, lately and now.

A queue's figure counts what it borrows beyond its guarantee. Below a queue it counts all cards.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from gpuctl.objects.gpuqueues import CARD, GpuQueue, PastUse
from gpuctl.objects.queue_tree import QueueTree

Account = tuple[str, ...]
"""Queues from the top down, and then ``/NAMESPACE`` and ``@USER`` where a queue has several."""
NO_QUEUE: Account = ("",)
"""The pods in no queue compete together, as one queue of weight 1."""

HALF_LIFE_S = 86_400.0
_TURN_S = 3600.0  # what is used now, or would be, counts as if it went on for so long
_NEGLIGIBLE = CARD / 1000
_GUEST = -1
_OUTSIDE = ("no queue",)


@dataclass(slots=True)
class _Use:
    queue: GpuQueue | None = None
    guaranteed: Mapping[int, int] = field(default_factory=dict)
    used: Counter[int] = field(default_factory=Counter)
    """By the position of its queue's quota."""
    amount: int = 0
    mean: float = 0.0
    at_s: float = 0.0
    """When `mean` was the decayed mean of `amount`."""


class Shares:
    """`ClusterState` tells it what each pod holds. With a `half_life_s` of 0 it has no past."""

    def __init__(self, now_s: Callable[[], float]) -> None:
        self._now_s, self.half_life_s = now_s, HALF_LIFE_S
        self._tree = QueueTree()
        self._accounts: dict[str, Account] = {}  # by queue
        self._uses: dict[Account, _Use] = {}
        self._held: dict[str, tuple[Account, Mapping[str, int], bool]] = {}  # by pod UID
        self.version = self._tree_version = 0
        self._changes: OrderedDict[Account, int] = OrderedDict()  # each one's last, in order
        self._busy_weights = Counter[Account]()  # of each one's children that hold anything
        self._borrowed = 0  # by the accounts at the top

    def account(self, namespace: str, user: str) -> Account:
        if (queue := self._tree.by_namespace.get(namespace)) is None:
            return NO_QUEUE
        account = self.account_of(queue)
        if len(queue.namespaces) > 1:
            account += (f"/{namespace}",)
        return (*account, f"@{user}") if queue.users else account

    def account_of(self, queue: GpuQueue) -> Account:
        return self._accounts[queue.name]

    def replace_queues(self, tree: QueueTree) -> None:
        """Forget what pods hold, and keep the past, also of a queue that has another parent now."""
        earlier, self._tree, self._uses, self._held = self._uses, tree, {}, {}
        self._busy_weights, self._borrowed, self._changes = Counter(), 0, OrderedDict()
        self._tree_version += 1
        self._accounts = {
            name: tuple(each.name for each in reversed(lineage))
            for name, lineage in tree.lineages.items()
        }
        for account, use in earlier.items():
            queues = [name for name in account if not name.startswith(("/", "@"))]
            if account != NO_QUEUE and queues and queues[-1] in tree.by_name:
                account = self.account_of(tree.by_name[queues[-1]]) + account[len(queues) :]
            elif account != NO_QUEUE:
                continue
            self._use(account).mean = self._mean(use)

    def hold(self, uid: str, account: Account, by_model: Mapping[str, int], is_guest: bool) -> None:
        """Say what a pod holds, in millionths of a card. It may be nothing."""
        held = (account, by_model, is_guest) if by_model else None
        if (earlier := self._held.pop(uid, None)) != held:
            for each, sign in ((earlier, -1), (held, 1)):
                if each:
                    self._count(*each, sign)
        if held:
            self._held[uid] = held

    def amount(self, account: Account) -> int:
        return self._use(account).amount

    def weight(self, account: Account) -> int:
        return queue.weight if (queue := self._use(account).queue) else 1

    def figure(self, account: Account, more: int = CARD) -> float:
        """What it would have had, by weight, with so much more. Among siblings the lowest is first.

        A turn counts one card more, whatever is asked. If size counted, a large workload that
        cannot start would hold up the small ones of its queue.
        """
        use, half_life_s = self._use(account), self.half_life_s
        part = 1 - 2 ** (-_TURN_S / half_life_s) if half_life_s else 1
        mean = self._mean(use) // _NEGLIGIBLE * _NEGLIGIBLE  # as a status and a dump would give it
        return (mean + part * (use.amount + more)) / self.weight(account) / CARD

    def is_due(self, account: Account, more: int, total: int, rival: Account = ()) -> bool:
        """Whether with so much more it would be within its weight's part of what can be borrowed.

        `total` is what the cluster has. A `rival` has its part even if it holds nothing.
        """
        free = max(total - self.amount(()), 0)
        part, weights = 1.0, self._busy_weights
        for length in range(1, len(account) + 1):
            idle = {each for each in (account[:length], rival[:length]) if not self.amount(each)}
            waiting = (a for a in idle if len(a) == length and a[:-1] == account[: length - 1])
            siblings = weights[account[: length - 1]] + sum(map(self.weight, waiting))
            part *= self.weight(account[:length]) / siblings
        return part < 1 and self.amount(account) + more <= part * (self._borrowed + free)

    def has_more(self, account: Account, than: Account) -> bool:
        """For its weight, where the two part in the tree."""
        pairs = enumerate(zip(account, than, strict=False), 1)
        length = next((n for n, (a, b) in pairs if a != b), 0)
        one, other = account[:length], than[:length]
        return self.amount(one) * self.weight(other) > self.amount(other) * self.weight(one)

    def epoch(self) -> tuple[int, int]:
        """While it is the same, no figures change but those that `changed_since` names."""
        return self._tree_version, int(self._now_s())

    def changed_since(self, version: int) -> Iterator[Account]:
        for account in reversed(self._changes):
            if self._changes[account] <= version:
                return
            yield account

    def past(self) -> dict[str, list[PastUse]]:
        """By queue, its own past and that of its namespaces and users, for its status.

        The pods in no queue have no status of their own, so the first queue keeps their past too.
        """
        found, first = dict[str, list[PastUse]](), min(self._tree.by_name, default="")
        for account, use in list(self._uses.items()):
            mean = self._mean(use)
            queues = [name for name in account if name in self._tree.by_name]
            if mean < _NEGLIGIBLE and not any(use.used.values()):
                del self._uses[account]
                self._changes.pop(account, None)
            elif account and self.half_life_s and (use.amount or mean >= _NEGLIGIBLE):
                below = account[len(queues) :] if queues else _OUTSIDE
                past = PastUse(below, mean, use.amount, self._now_s())
                found.setdefault(queues[-1] if queues else first, []).append(past)
        return found

    def recall(self, queue: str, stored: Iterable[PastUse]) -> None:
        """Take over what an earlier `serve` has noted."""
        for each in stored if queue in self._tree.by_name else ():
            if each.below != _OUTSIDE:
                account = self.account_of(self._tree.by_name[queue]) + each.below
            elif queue == min(self._tree.by_name):
                account = NO_QUEUE
            else:
                continue
            use = self._use(account)
            use.mean, use.at_s = self.carried(each), self._now_s()
            self._touch(account)

    def carried(self, past: PastUse) -> float:
        """Its mean by now, if its amount has stayed."""
        return self._mean(_Use(amount=past.amount, mean=past.mean, at_s=past.at_s))

    def restart(self) -> None:
        """The clock has been set to another time, as for a replay, which has no past."""
        for use in self._uses.values():
            use.mean, use.at_s = 0.0, self._now_s()

    def copy_past(self, other: "Shares") -> None:
        self.half_life_s = other.half_life_s
        for account, use in other._uses.items():
            self._use(account).mean = other._mean(use)

    def _use(self, account: Account) -> _Use:
        if (use := self._uses.get(account)) is None:
            queue = self._tree.by_name.get(account[-1]) if account else None
            guaranteed = self._tree.guaranteed(queue) if queue else {}
            use = self._uses[account] = _Use(queue, guaranteed, at_s=self._now_s())
        return use

    def _touch(self, account: Account) -> None:
        self._changes[account] = self.version = self.version + 1
        self._changes.move_to_end(account)

    def _mean(self, use: _Use) -> float:
        if not self.half_life_s:
            return 0.0
        left = math.exp2(min(use.at_s - self._now_s(), 0) / self.half_life_s)
        return use.mean * left + use.amount * (1 - left)

    def _count(self, account: Account, by_model: Mapping[str, int], guest: bool, sign: int) -> None:
        self._touch(account)
        for own in _prefixes(account):
            use = self._use(own)
            before = use.amount
            use.mean, use.at_s = self._mean(use), self._now_s()
            for model, cost in by_model.items():
                position = use.queue.quota_of(model) if use.queue and not guest else _GUEST
                use.used[position] += sign * cost
            beyond = (used - use.guaranteed.get(n, 0) for n, used in use.used.items())
            use.amount = sum(max(each, 0) for each in beyond)
            if len(own) == 1:
                self._borrowed += use.amount - before
            if own and bool(before) != bool(use.amount):
                self._busy_weights[own[:-1]] += (
                    self.weight(own) if use.amount else -self.weight(own)
                )


def _prefixes(account: Account) -> Iterator[Account]:
    return (account[:length] for length in range(len(account) + 1))
