"""How many cards and nodes moving pods could free. It works on a fork and changes nothing."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from gpuctl.core.allocator.stranded import booked_share
from gpuctl.core.model.booking import Booking, Grant
from gpuctl.core.model.inventory import DEFAULT_SLOTS, FULL_COMPUTE, GPUCTL
from gpuctl.core.model.request import HostNeeds, Request
from gpuctl.core.policies import make_policy
from gpuctl.inputs.model import Snapshot
from gpuctl.objects.dialects import nvidia
from gpuctl.objects.meta import Json
from gpuctl.report.document import encode_move
from gpuctl.scheduling.moves import Move, relocate
from gpuctl.text import counted

Card = tuple[str, str]
"""A node's name and a card's UUID."""


def repack(snapshot: Snapshot, peaks_mib: Mapping[str, int] | None, headroom_percent: int) -> Json:
    packer = _Packer(snapshot)
    cards_before = packer.cards_in_use()
    resized = packer.resize(peaks_mib, headroom_percent) if peaks_mib else []
    packer.free_nodes()
    packer.free_cards()
    cards_after = packer.cards_in_use()
    nodes_before, nodes_after = ({node for node, _ in each} for each in (cards_before, cards_after))
    moves = (
        packer.moves.values()
        if len(cards_after) + len(nodes_after) < len(cards_before) + len(nodes_before)
        else ()
    )
    return {
        "cardsInUse": len(cards_before),
        "cardsFreed": len(cards_before) - len(cards_after),
        "nodesFreed": len(nodes_before - nodes_after),
        "freedNodes": sorted(nodes_before - nodes_after),
        "resized": resized,
        "moves": [encode_move(snapshot.ledger, move) for move in moves],
    }


class _Packer:
    """A place that was emptied is fenced off by a dummy booking, so no later move refills it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.moves: dict[str, Move] = {}
        """By pod UID, in an order in which they can be made."""
        self._snapshot, self._ledger = snapshot, snapshot.ledger.fork()
        self._policy, self._candidates = make_policy("binpack"), snapshot.candidates()
        self._requests: dict[str, Request] = {}
        for uid, entry in snapshot.state.pods.items():
            booking = self._ledger.booking(uid)
            if entry.request and entry.movable and booking and booking.grants:
                self._requests[uid] = entry.request

    def cards_in_use(self) -> set[Card]:
        return _cards(b for b in self._ledger.bookings() if b.uid in self._snapshot.state.pods)

    def resize(self, peaks_mib: Mapping[str, int], headroom_percent: int) -> list[Json]:
        """Shrink pods of one whole card to their peak plus headroom, as if gpuctl served them."""
        ledger, resized, measured = self._ledger, [], set()
        for node in list(ledger.nodes()):
            if node.system == nvidia.WHOLE:
                cards = tuple(c if c.mig else replace(c, slots=DEFAULT_SLOTS) for c in node.cards)
                ledger.set_node(replace(node, cards=cards, system=GPUCTL))
        for entry in self._snapshot.state.pods.values():
            name = entry.key if entry.key in peaks_mib else entry.name
            measured.add(name)
            request, booking = self._requests.get(entry.uid), ledger.booking(entry.uid)
            if request is None or booking is None or name not in peaks_mib:
                continue
            host, (grant, *more) = ledger.node(booking.node), booking.grants
            wanted_mib = max(-(-peaks_mib[name] * (100 + headroom_percent) // 100), 1)
            whole = not more and grant.compute == FULL_COMPUTE and grant.mig is None
            if whole and host and host.system == GPUCTL and wanted_mib < grant.memory_mib:
                ask = replace(request.shape.asks[0], memory_mib=wanted_mib, compute=0)
                shape = replace(request.shape, asks=(ask,), foreign=())
                self._requests[entry.uid] = replace(request, shape=shape)
                smaller = replace(grant, memory_mib=wanted_mib, compute=0)
                ledger.book(replace(booking, grants=(smaller,)))
                sizes = {"fromMiB": grant.memory_mib, "toMiB": wanted_mib}
                resized.append({"pod": entry.key, "peakMiB": peaks_mib[name], **sizes})
        if strangers := sorted(peaks_mib.keys() - measured):
            self._snapshot.warnings.append(
                f"--usage names {counted(len(strangers), 'pod')} that the input lacks, "
                f"such as {strangers[0]}"
            )
        return resized

    def free_nodes(self) -> None:
        ledger = self._ledger
        cards = {n.name: [(n.name, card.uuid) for card in n.cards] for n in ledger.nodes()}
        self._fence(c for name in cards if not ledger.books(name).uses for c in cards[name])
        for name in sorted(cards, key=lambda name: (self._load(cards[name]), name)):
            self._vacate(cards[name], most_opened=len(ledger.books(name).uses))

    def free_cards(self) -> None:
        ledger = self._ledger
        cards = [(node.name, card.uuid) for node in ledger.nodes() for card in node.cards]
        self._fence(card for card in cards if not ledger.books(card[0]).use(card[1]).charges)
        for load, card in sorted((self._load([card]), card) for card in cards):
            if load < 1:
                self._vacate([card], most_opened=0)

    def _load(self, cards: Sequence[Card]) -> float:
        if not cards:
            return 0
        books, uuids = self._ledger.books(cards[0][0]), {uuid for _, uuid in cards}
        here = books.node.cards if books.node else ()
        return sum(booked_share(card, books.use(card.uuid)) for card in here if card.uuid in uuids)

    def _fence(self, cards: Iterable[Card]) -> list[str]:
        uids = []
        for node, uuid in list(cards):
            uids.append(f"fence {node} {uuid}")
            grants = (Grant("", uuid, 0, FULL_COMPUTE),)
            self._ledger.book(
                Booking(uid=uids[-1], name="", node=node, grants=grants, host=HostNeeds(pods=0))
            )
        return uids

    def _vacate(self, cards: Sequence[Card], most_opened: int) -> None:
        ledger = self._ledger
        uids = dict.fromkeys(
            uid for node, uuid in cards for uid in ledger.books(node).use(uuid).charges
        )
        if not uids or not uids.keys() <= self._requests.keys():
            return
        leaving = [booking for uid in uids if (booking := ledger.release(uid))]
        fences = self._fence(
            set(cards) | {c for c in _cards(leaving) if not ledger.books(c[0]).use(c[1]).charges}
        )
        moves = relocate(ledger, leaving, self._requests, self._policy, self._candidates)
        targets = _cards(move.after for move in moves or ())
        opened = sum(
            ledger.books(node).use(uuid).charges.keys() <= uids.keys() for node, uuid in targets
        )
        if moves is None or opened > most_opened:
            for uid in fences:
                ledger.release(uid)
            for booking in leaving:
                ledger.book(booking)
            return
        for move in moves:  # a pod that moves twice goes straight to where it ends up
            first = self.moves.pop(move.before.uid, move)
            self.moves[move.before.uid] = Move(first.before, move.after)


def _cards(bookings: Iterable[Booking]) -> set[Card]:
    return {(booking.node, grant.uuid) for booking in bookings for grant in booking.grants}
