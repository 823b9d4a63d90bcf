"""The ledger: which pod holds what, on which node.

A pod is either booked or not::

    (absent) --book--> booked --book again--> booked (replaced) --release--> (absent)

Entries are keyed by pod UID and card UUID, never by name or index. Every change can be repeated
safely, and nodes and pods may arrive in any order, so the same facts always give the same ledger.
It records what it is told, even an overbooking: `place` is what prevents one, and
`gpuctl.core.ledger.overbooking` is what finds one.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

from gpuctl.core.ledger.arrays import Table
from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.ledger.trial import Booked, NodeChanged, Released, Trial
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import Node


class Observer(Protocol):
    """Follows a ledger. It is told after each change, those of a trial and its undoing included."""

    def booked(self, booking: Booking, /) -> None: ...

    def released(self, booking: Booking, /) -> None: ...

    def node_changed(self, name: str, /) -> None: ...


class Ledger:
    """Nodes, and the bookings on them."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.observers: list[Observer] = []
        """Internal. A fork has none."""
        self.version = 0
        """Internal. Rises with each change; undoing a trial puts it back."""
        self.last_gain = 0
        """Internal. The `version` of the last change that may have made room."""
        self._clock = 0  # never put back, so that no version stands for two states
        self._states: dict[str, NodeState] = {}
        # A pod that a trial released is None here, which keeps its place in the order.
        self._bookings: dict[str, Booking | None] = {}
        self._table = Table()
        # For each changed node, the cards that were booked, or None if it may have gained room.
        # In order: ties go to the node added first.
        self._changed: dict[str, set[str] | None] = {}
        self._trial: Trial | None = None
        for node in nodes:
            self.set_node(node)

    def set_node(self, node: Node) -> bool:
        """Add or replace a node, keeping its bookings. Returns whether anything changed."""
        if self.node(node.name) == node:
            return False
        self._change_node(node.name, node)
        return True

    def remove_node(self, name: str) -> None:
        """Stop offering a node. Its pods stay booked until they are released."""
        if self.node(name) is not None:
            self._change_node(name, None)

    def book(self, booking: Booking) -> None:
        """Record a pod's booking, replacing any earlier one with its UID."""
        earlier = self._bookings.get(booking.uid)
        if earlier is not None:
            if earlier == booking:
                return
            self.release(booking.uid)
        state = self._begin_change(booking.node, gain=False)
        if self._trial is not None:
            self._trial.log.append(Booked(booking, booking.uid in self._bookings))
        self._add(state, booking)

    def release(self, uid: str) -> Booking | None:
        """Forget a pod. Returns what it held, if anything."""
        booking = self._bookings.get(uid)
        if booking is not None:
            state = self._begin_change(booking.node, gain=True)
            if self._trial is not None:
                self._trial.log.append(Released(booking))
            self._remove(state, booking, keep_place=self._trial is not None)
        return booking

    @contextmanager
    def trial(self) -> Iterator[Trial]:
        """A what-if on this ledger: leaving the block undoes every change made inside it.

        Call ``keep()`` on the trial to keep them instead. Trials nest, and an exception always
        undoes. The cost is that of the changes, whatever the size of the cluster.
        """
        outer, table_version = self._trial, self.table().version
        trial = self._trial = Trial(self.version, self.last_gain)
        keep = False
        try:
            yield trial
            keep = trial.kept
        finally:
            if not keep:
                self._undo(trial, table_version)
            self._trial = outer
        if keep:
            if outer is None:
                self._commit(trial)
            else:
                outer.absorb(trial)

    @property
    def in_trial(self) -> bool:
        """Whether a trial is open, or is being undone. Internal."""
        return self._trial is not None

    def gained_since(self, version: int) -> list[str]:
        """The nodes that changed or lost a pod after that version, in no undone trial. Internal."""
        if self.last_gain <= version:
            return []
        states = self._states.items()
        return [name for name, state in states if state.last_gain > version and state.node]

    def fork(self, names: Iterable[str] | None = None) -> "Ledger":
        """An independent copy: of everything, or, cheaply, of the named nodes."""
        copy = Ledger()
        for name in self._states if names is None else names:
            state = self._states.get(name)
            if state is None:
                continue
            if state.node is not None:
                copy.set_node(state.node)
            for booking in state.bookings.values():
                copy.book(booking)
        return copy

    def node(self, name: str) -> Node | None:
        """The node of that name, if the ledger has one."""
        state = self._states.get(name)
        return state.node if state else None

    def nodes(self) -> Iterator[Node]:
        """Every node, in the order added."""
        return (state.node for state in self._states.values() if state.node is not None)

    def booking(self, uid: str) -> Booking | None:
        """What the pod with that UID holds, if it is booked."""
        return self._bookings.get(uid)

    def bookings(self) -> Iterator[Booking]:
        """Every booking, in the order made."""
        return filter(None, self._bookings.values())

    def books(self, name: str) -> NodeState:
        """A node's bookings and totals; empty for a name that the ledger has never seen."""
        return self._states.get(name) or NodeState()

    def table(self) -> Table:
        """The same facts as arrays, brought up to date. Internal."""
        if self._changed:
            for name, booked in self._changed.items():
                self._table.write(name, self._states.get(name), booked)
            self._changed.clear()
        return self._table

    def _begin_change(self, name: str, *, gain: bool) -> NodeState:
        state = self._states.get(name)
        if self._trial is not None:
            self._trial.remember(name, state)
        if state is None:
            state = self._states[name] = NodeState()
        self.version = self._clock = self._clock + 1
        if gain:
            self.last_gain = state.last_gain = self.version
        return state

    def _change_node(self, name: str, node: Node | None) -> None:
        state = self._begin_change(name, gain=True)
        if self._trial is not None:
            self._trial.log.append(NodeChanged(name, state.node))
        self._put_node(name, node)

    def _put_node(self, name: str, node: Node | None) -> None:
        self._states[name].node = node
        self._changed[name] = None
        if self._trial is None:
            self._drop_if_unused(name)
        else:
            # Rows are handed out last freed first, so undoing in reverse returns each node's own.
            self.table()
        for observer in self.observers:
            observer.node_changed(name)

    def _add(self, state: NodeState, booking: Booking) -> None:
        self._bookings[booking.uid] = booking
        state.add(booking)
        if (booked := self._changed.setdefault(booking.node, set())) is not None:
            for grant in booking.grants:
                booked.add(grant.uuid)
        for observer in self.observers:
            observer.booked(booking)

    def _remove(self, state: NodeState, booking: Booking, *, keep_place: bool) -> None:
        if keep_place:
            self._bookings[booking.uid] = None
        else:
            del self._bookings[booking.uid]
        state.remove(booking)
        self._changed[booking.node] = None
        if self._trial is None:
            self._drop_if_unused(booking.node)
        for observer in self.observers:
            observer.released(booking)

    def _drop_if_unused(self, name: str) -> None:
        state = self._states[name]
        if state.node is None and not state.bookings:
            del self._states[name]

    def _undo(self, trial: Trial, table_version: int) -> None:
        for change in reversed(trial.log):
            match change:
                case Booked(booking, had_place):
                    self._remove(self._states[booking.node], booking, keep_place=had_place)
                case Released(booking):
                    self._add(self._states[booking.node], booking)
                case NodeChanged(name, before):
                    self._put_node(name, before)
        for name, saved in trial.before.items():
            if saved is None:
                del self._states[name]
            else:
                self._states[name].restore(*saved)
        self.version, self.last_gain = trial.version, trial.last_gain
        if self._table.version == table_version:
            self._changed.clear()  # the arrays never saw the trial

    def _commit(self, trial: Trial) -> None:
        """Leave the ledger as the same changes would have without a trial."""
        for change in trial.log:
            if not isinstance(change, NodeChanged):
                uid = change.booking.uid
                if booking := self._bookings.pop(uid, None):
                    self._bookings[uid] = booking
        for name in trial.before:
            self._drop_if_unused(name)
