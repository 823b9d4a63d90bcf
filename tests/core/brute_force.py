"""Small random clusters, and answers about them found by trying everything.

The rules are written out again from docs/requesting.rst, and share no arithmetic with the core.
"""

import itertools
from collections import Counter

from msgspec.structs import replace

from gpuctl import Booking, Ledger, Placement, Request, make_policy, place
from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import Card, Mig, MigProfile, MigSlice, Node
from gpuctl.core.model.request import Ask, CardFilter, HostNeeds, Role, Shape

GIB = 1024
# An A30's profiles: four memory slices keep the number of layouts small.
FOUR_SLICES = Mig(
    (
        MigProfile("1g.6gb", 6 * GIB, 1, 1, (0, 1, 2, 3), 4),
        MigProfile("1g.6gb+me", 6 * GIB, 1, 1, (0, 1, 2, 3), 1),
        MigProfile("2g.12gb", 12 * GIB, 2, 2, (0, 2), 2),
        MigProfile("4g.24gb", 24 * GIB, 4, 4, (0,), 1),
    )
)


def random_card(draw, uuid, index, *, mig=False):
    card = Card(
        uuid=uuid,
        index=index,
        model=draw.choice(["T4", "T4", "L4"]),
        memory_mib=draw.choice([12, 16, 16]) * GIB,
        slots=draw.choice([2, 3, 32, 32]),
        healthy=draw.random() > 0.05,
    )
    if mig:
        occupied = (MigSlice("1g.6gb", draw.randrange(4), 1),) * (draw.random() < 0.15)
        return replace(card, memory_mib=24 * GIB, mig=replace(FOUR_SLICES, occupied=occupied))
    return replace(
        card,
        foreign_memory_mib=GIB * (draw.random() < 0.1),
        idle_memory_mib=GIB * (draw.random() < 0.1),
        whole_only=draw.random() < 0.05,
        closes_when_full=draw.random() < 0.3,
        numa_node=draw.choice([0, 0, 1]),
    )


def random_node(draw, name, *, mig=False):
    count = draw.randint(1, 2) if mig else draw.randint(2, 3)
    return Node(
        name=name,
        cards=tuple(random_card(draw, f"{name}-{i}", i, mig=mig) for i in range(count)),
        cpu_milli=draw.choice([8, 12, 40]) * 1000,
        memory_bytes=draw.choice([12, 40]),
        max_pods=draw.choice([5, 110, 110]),
        other_resources={"rdma": 2},
    )


def random_ask(draw, container="main", role=Role.APP, *, mig=False):
    ask = Ask(container=container, role=role, count=draw.choice([1, 1, 1, 2]))
    if mig:
        names = ["1g.6gb", "1g.6gb", "1g.6gb+me", "2g.12gb", "2g.12gb", "4g.24gb"]
        return replace(ask, mig=draw.choice(names), compute=0)
    if (kind := draw.random()) < 0.15:
        return ask
    ask = replace(ask, distinct=draw.random() > 0.15)
    ask = replace(ask, same_numa=ask.distinct and draw.random() < 0.3)
    if kind < 0.35:
        percent = draw.choice([25, 50, 60])
        return replace(ask, memory_percent=percent, compute=percent)
    return replace(ask, memory_mib=draw.randint(1, 11) * GIB, compute=draw.choice([0, 0, 30, 50]))


def random_shape(draw, containers, *, mig=False):
    roles = [draw.choice([Role.INIT, Role.SIDECAR, Role.APP]) for _ in range(containers)]
    roles.sort(key=lambda role: role is Role.APP)
    asks = tuple(random_ask(draw, f"c{i}", role, mig=mig) for i, role in enumerate(roles))
    other = (("rdma", 1),) * (draw.random() < 0.15)
    host = HostNeeds(draw.randint(0, 4) * 1000, draw.randint(0, 4), other)
    accepted = CardFilter(models=("T4",) * (draw.random() < 0.1))
    return Shape(asks=asks, host=host, cards=accepted)


def random_cluster(draw, nodes, offers, *, mig=False):
    """Filled by offering it pods of three priorities, some of which need no GPU."""
    ledger = Ledger(random_node(draw, f"n{n}", mig=mig) for n in range(nodes))
    policy = make_policy(draw.choice(["binpack", "spread"]))
    for number in range(offers):
        shape = random_shape(draw, draw.choice([0, 1, 1, 1, 2]), mig=mig)
        name = f"p{number}"
        request = Request(uid=name, name=name, shape=shape, priority=draw.choice([0, 0, 1, 2]))
        if isinstance(outcome := place(ledger, request, None, policy), Placement):
            ledger.book(Booking.of(request, outcome))
    return ledger


def fits(node, tenants, shape):
    """Whether any choice of cards gives the pod a place beside these bookings."""
    if not host_holds(node, tenants, shape):
        return False

    def extend(grants, asks):
        if not cards_hold(node, tenants, grants):
            return False
        return not asks or any(
            extend((*grants, *more), asks[1:]) for more in choices(node, asks[0], shape.cards)
        )

    return extend((), shape.asks)


def is_sound(node, tenants, shape, placement):
    """Whether the placement gives each container what it asked for, and overbooks nothing."""
    for ask in shape.asks:
        own = Counter(grant for grant in placement.grants if grant.container == ask.container)
        if own not in map(Counter, choices(node, ask, shape.cards)):
            return False
    return host_holds(node, tenants, shape) and cards_hold(node, tenants, placement.grants)


def host_holds(node, tenants, shape):
    hosts = [shape.host, *(pod.host for pod in tenants)]
    return (
        len(hosts) <= node.max_pods
        and sum(host.cpu_milli for host in hosts) <= node.cpu_milli
        and sum(host.memory_bytes for host in hosts) <= node.memory_bytes
        and sum(dict(host.other).get("rdma", 0) for host in hosts) <= node.other_resources["rdma"]
    )


def choices(node, ask, accepted):
    """Every set of grants that would give one container what it asks for."""
    grants = []
    for card in node.cards:
        if not card.healthy or card.model not in (accepted.models or (card.model,)):
            continue
        if ask.mig and card.mig:
            (profile,) = (each for each in card.mig.profiles if each.name == ask.mig)
            amounts = profile.memory_mib, 25 * profile.compute_slices
            places = (MigSlice(profile.name, start, profile.size) for start in profile.starts)
            grants += [Grant(ask.container, card.uuid, *amounts, at, ask.role) for at in places]
        elif not ask.mig and not card.mig and (ask.compute == 100 or not card.whole_only):
            memory_mib = ask.memory_mib or card.memory_mib * ask.memory_percent // 100
            grants.append(Grant(ask.container, card.uuid, memory_mib, ask.compute, None, ask.role))
    if ask.same_numa:
        numa = {card.uuid: card.numa_node for card in node.cards}
        sets = itertools.combinations(grants, ask.count)
        return (each for each in sets if len({numa[grant.uuid] for grant in each}) == 1)
    if ask.distinct or ask.mig:
        return itertools.combinations(grants, ask.count)
    return itertools.combinations_with_replacement(grants, ask.count)


def cards_hold(node, tenants, grants):
    for card in node.cards:
        pods = [[g for g in pod.grants if g.uuid == card.uuid] for pod in tenants]
        others, own = list(filter(None, pods)), [g for g in grants if g.uuid == card.uuid]
        holds = _slices_fit if card.mig else _shares_fit
        slots = sum(_most(pod, lambda grant: 1) for pod in (own, *others))
        if own and not (slots <= card.slots and holds(card, others, own)):
            return False
    return True


def _most(grants, amount_of):
    """The most that a pod holds at any moment: beside one init container, or once it runs."""
    moments = [[grant for grant in grants if grant.role is not Role.INIT]]
    for position, init in enumerate(grants):
        if init.role is Role.INIT:
            sidecars = [grant for grant in grants[:position] if grant.role is Role.SIDECAR]
            moments.append(sidecars + [g for g in grants if g.container == init.container])
    return max(sum(map(amount_of, moment)) for moment in moments)


def _shares_fit(card, others, own):
    computes = [_most(pod, lambda grant: grant.compute) for pod in (own, *others)]
    if sum(computes) > 100 or (100 in computes and (others or card.foreign_memory_mib)):
        return False
    if card.closes_when_full and sum(computes[1:]) >= 100:
        return False
    shares = [grant for grant in own if grant.compute < 100]
    shared_mib = sum(_most(pod, lambda grant: grant.memory_mib) for pod in (shares, *others))
    return (
        shared_mib <= card.memory_mib - card.foreign_memory_mib - card.idle_memory_mib
        and _most(own, lambda grant: grant.memory_mib) <= card.memory_mib
    )


def _slices_fit(card, others, own):
    """A slice lasts as long as its pod. An init container may borrow any but a sidecar's."""
    for one, other in itertools.combinations(own, 2):
        roles = {one.role, other.role}
        if one.mig == other.mig and (Role.INIT not in roles or Role.SIDECAR in roles):
            return False
    slices = [each for pod in (own, *others) for each in {grant.mig for grant in pod}]
    slices += card.mig.occupied
    cells = [cell for each in slices for cell in range(each.start, each.start + each.size)]
    return len(cells) == len(set(cells)) and sum("+me" in each.profile for each in slices) <= 1


def least_harm(ledger, request, allowed, *, leaving=(), by_priority=True, barred=None):
    """The lowest (highest priority, victims) of any plan, or None if there is no plan.

    `allowed` judges a set of victims, and `barred` the pods that would stay on a node.
    """
    harms = []
    for node in ledger.nodes():
        pods = [pod for pod in ledger.books(node.name).bookings.values() if pod.uid not in leaving]
        pool = [pod for pod in pods if pod.priority < request.priority or not by_priority]
        if not fits(node, [pod for pod in pods if pod not in pool], request.shape):
            continue
        for count in range(len(pool) + 1):
            for victims in itertools.combinations(pool, count):
                harm = harm_of(victims, by_priority=by_priority)
                if harms and harm >= min(harms):
                    continue
                staying = [pod for pod in pods if pod not in victims]
                if allowed(victims) and not (barred and barred(staying)):
                    harms += [harm] * fits(node, staying, request.shape)
    return min(harms, default=None)


def harm_of(victims, *, by_priority=True):
    return max((pod.priority * by_priority for pod in victims), default=-1), len(victims)
