"""Once a member of a group or a segment has a node, the others go where it has their label."""

from collections.abc import Hashable

from gpuctl.core.model.booking import Booking
from gpuctl.core.model.refusal import Code
from gpuctl.scheduling.rules.nodes import Nodes
from gpuctl.scheduling.rules.tallies import Holders
from gpuctl.scheduling.rules.verdict import Findings

Bond = tuple[Hashable, str]
"""A group, a role or a segment, and the node label that its members must share, if any."""


class Locality:
    """Follows the GPU members of groups. Members with no GPU neither fix a domain nor obey it."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self.members: dict[str, tuple[Bond, ...]] = {}
        """By pod UID."""
        self._booked: Holders[Hashable] = Holders(nodes)

    def change(self, booking: Booking, step: int) -> None:
        for fellows, _ in self.members.get(booking.uid, ()):
            self._booked.change(fellows, booking.uid, booking.node, step)

    def binds(self, uid: str) -> tuple[Bond, ...]:
        bonds = self.members.get(uid)
        return tuple(each for each in bonds if each[1]) if bonds else ()

    def judge(self, found: Findings, group: Hashable, key: str) -> None:
        absent = self._nodes.label(key).absent
        found.bar(Code.GROUP, absent, f"the node has no label {key}")
        tally = self._booked.tallies.get(group)
        if tally is not None and (beside := tally.beside(key)).any():
            found.bar(Code.GROUP, ~beside & ~absent, f"its other members are in another {key}")
