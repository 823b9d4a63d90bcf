"""A service's spread, as the solver can keep it: some replicas stay in their zones, or apart."""

from collections import Counter
from dataclasses import dataclass, field

from gpuctl.objects.capacity import ZONE
from gpuctl.planner.fleet import Fleet
from gpuctl.scheduling.move_rules import Spread

_MOST_SERVICES = 40
"""Each service that is kept apart is a class of its own, and with more the bound gets slow."""


@dataclass
class Anchors:
    in_zone: set[str] = field(default_factory=set)
    """The UIDs of the replicas that keep their zones."""
    apart: dict[str, tuple[str, frozenset[str]]] = field(default_factory=dict)
    """By UID, a name for replicas that share no node, and the nodes of those that must stay."""


def spread_anchors(fleet: Fleet, *, strict: bool) -> Anchors:
    """If `strict`, they are enough to keep every spread. Otherwise they are only necessary.

    Equal replicas can take each other's places, so it does not matter which ones are chosen.
    """
    anchors, spreads = Anchors(), {each.uids[0]: each for each in fleet.rules.spreads.values()}
    zones = {node.labels.get(ZONE) for node in fleet.templates.ledger.nodes()} - {None}
    for name, spread in spreads.items():
        uids = [uid for uid in spread.uids if uid in fleet.homes]
        free = [uid for uid in uids if uid not in fleet.fixed]
        kinds = {(fleet.request(uid).shape, fleet.request(uid).constraints) for uid in free}
        if not free or (not strict and len(kinds) > 1):
            continue
        in_zone = _one_in_each_zone(fleet, spread, uids)
        keeps_zones = strict or spread.zones == len(zones)
        if keeps_zones:
            anchors.in_zone.update(in_zone)
        least = spread.nodes if keeps_zones else max(spread.nodes, spread.zones)
        if least > 1 and (strict or len(spreads) <= _MOST_SERVICES):
            taken = frozenset(fleet.homes[uid].node for uid in uids if uid in fleet.fixed)
            by_node = {fleet.homes[uid].node: uid for uid in (*free, *in_zone)}
            chosen = [uid for node, uid in by_node.items() if node not in taken]
            for uid in chosen[: max(least - len(taken), 0)]:
                anchors.apart[uid] = name, taken if strict else frozenset()
    return anchors


def _one_in_each_zone(fleet: Fleet, spread: Spread, uids: list[str]) -> list[str]:
    """In its fullest zones, but for those where a replica must stay anyway."""
    zone_of = {uid: fleet.nodes[fleet.homes[uid].node].labels.get(ZONE) for uid in uids}
    held = {zone for uid, zone in zone_of.items() if zone and uid in fleet.fixed}
    counts = Counter(zone for zone in zone_of.values() if zone and zone not in held)
    wanted = counts.most_common(max(spread.zones - len(held), 0)) if spread.zones > 1 else []
    return [next(uid for uid in uids if zone_of[uid] == zone) for zone, _ in wanted]
