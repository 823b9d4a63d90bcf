"""`gpuctl.io/group-within`: once a member has a node, the others go where it has that label."""

from collections.abc import Hashable

from gpuctl.core.model.booking import Booking
from gpuctl.core.model.refusal import Code
from gpuctl.scheduling.rules.nodes import Nodes
from gpuctl.scheduling.rules.tallies import Holders
from gpuctl.scheduling.rules.verdict import Findings


class Locality:
    """Follows the GPU members of groups. Members with no GPU neither fix a domain nor obey it."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self.members: dict[str, tuple[Hashable, str]] = {}
        """By pod UID: its group, and the label that the group must share, if any."""
        self._booked: Holders[Hashable] = Holders(nodes)

    def change(self, booking: Booking, step: int) -> None:
        if member := self.members.get(booking.uid):
            self._booked.change(member[0], booking.uid, booking.node, step)

    def binds(self, uid: str) -> tuple[Hashable, str] | None:
        member = self.members.get(uid)
        return member if member and member[1] else None

    def judge(self, found: Findings, group: Hashable, key: str) -> None:
        absent = self._nodes.label(key).absent
        found.bar(Code.GROUP, absent, f"the node has no label {key}")
        tally = self._booked.tallies.get(group)
        if tally is not None and (beside := tally.beside(key)).any():
            found.bar(Code.GROUP, ~beside & ~absent, f"its other members are in another {key}")
