"""Placement and preemption give the answers that trying everything gives."""

import os
import random
from collections import Counter

import numpy as np
import pytest

from gpuctl import Booking, Placement, Request, make_policy, place
from gpuctl.core.allocator.placement import rank
from gpuctl.core.allocator.preemption import NoPlan, plan_preemption
from gpuctl.core.model.exclusions import Exclusions
from gpuctl.core.model.refusal import Code
from gpuctl.core.policies import policy_names
from tests.core import brute_force

SEEDS = range(int(os.environ.get("GPUCTL_TEST_SEEDS", "60")))
MODES = pytest.mark.parametrize("mig", [False, True], ids=["shares", "slices"])


def tenants(ledger, name, without=()):
    return [pod for pod in ledger.books(name).bookings.values() if pod.uid not in without]


def urgent(draw, number, most_containers, mig):
    shape = brute_force.random_shape(draw, draw.randint(0, most_containers), mig=mig)
    return Request(uid=f"u{number}", name="urgent", shape=shape, priority=draw.randint(1, 3))


@MODES
def test_a_pod_of_init_sidecar_and_app_containers_is_placed_exactly_when_it_fits(mig):
    outcomes = Counter()
    for seed in SEEDS:
        draw = random.Random(seed)
        ledger = brute_force.random_cluster(draw, 2, draw.randint(0, 5), mig=mig)
        policy = make_policy(draw.choice(policy_names()))
        requests = [urgent(draw, number, 4, mig) for number in range(4)]
        for number in range(8):  # shapes come again, so what was remembered of them is tested too
            shape = draw.choice(requests).shape
            request = Request(uid=f"u{number}", name="", shape=shape)
            policy.observe(ledger, request)
            nodes = {node.name: node for node in ledger.nodes()}
            fitting = {n for n in nodes if brute_force.fits(nodes[n], tenants(ledger, n), shape)}
            outcome = place(ledger, request, None, policy)
            assert {name for name, _ in rank(ledger, request, nodes, policy)} == fitting, seed
            assert isinstance(outcome, Placement) == bool(fitting), seed
            outcomes[bool(fitting), len(shape.asks) > 1] += 1
            if isinstance(outcome, Placement):
                others = tenants(ledger, outcome.node)
                assert brute_force.is_sound(nodes[outcome.node], others, shape, outcome), seed
                ledger.book(Booking.of(request, outcome))
            else:
                assert outcome.nearest.code not in (Code.SEARCH_LIMIT, Code.FITS), seed
                for pod in list(ledger.bookings())[:2]:
                    ledger.release(pod.uid)
    assert len(outcomes) == 4 and min(outcomes.values()) > len(SEEDS) / 4


class Rules:
    """Random protected pods, one disruption budget, and pods that the urgent one must avoid."""

    def __init__(self, draw, ledger):
        def some(chance):
            return {pod.uid for pod in ledger.bookings() if draw.random() < chance}

        self.ledger, self.protected, self.budgeted = ledger, some(0.1), some(0.3)
        self.rivals = some(draw.choice([0, 0, 0.3]))

    def may_evict(self, pod):
        return pod.uid not in self.protected

    def permitted(self, victims):
        return sum(pod.uid in self.budgeted for pod in victims) <= 1

    def allowed(self, victims):
        return all(map(self.may_evict, victims)) and self.permitted(victims)

    def barred(self, staying):
        return any(pod.uid in self.rivals for pod in staying)

    def excluded(self):
        table = self.ledger.table()
        rows = np.zeros(table.capacity, np.bool_)
        for name, row in table.rows.items():
            rows[row] = self.barred(tenants(self.ledger, name))
        return Exclusions({Code.POD_ANTI_AFFINITY: rows}) if self.rivals else None


@MODES
def test_preemption_evicts_the_lowest_priorities_and_then_the_fewest_pods(mig):
    victim_counts, without_gpu = Counter(), 0
    for seed in SEEDS:
        draw = random.Random(seed)
        ledger = brute_force.random_cluster(draw, 3, 30, mig=mig)
        rules, policy = Rules(draw, ledger), make_policy("binpack")
        for number in range(5):
            request, before = urgent(draw, number, 3, mig), list(ledger.bookings())
            leaving = {pod.uid for pod in before if draw.random() < 0.07}
            terms = {"leaving": leaving, "by_priority": draw.random() < 0.8}
            plan = plan_preemption(
                ledger,
                request,
                policy,
                may_evict=rules.may_evict,
                permitted=rules.permitted,
                excluded=rules.excluded,
                **terms,
            )
            assert list(ledger.bookings()) == before
            best = brute_force.least_harm(
                ledger, request, rules.allowed, barred=rules.barred, **terms
            )
            victim_counts[best and min(best[1], 2)] += 1
            if best is None:
                assert plan == NoPlan(ran_out=False), (seed, number)
                continue
            assert not isinstance(plan, NoPlan), (seed, number)
            harm = brute_force.harm_of(plan.victims, by_priority=terms["by_priority"])
            assert harm == best and rules.allowed(plan.victims), (seed, number)
            node = ledger.node(plan.placement.node)
            staying = tenants(ledger, node.name, leaving | {pod.uid for pod in plan.victims})
            assert brute_force.is_sound(node, staying, request.shape, plan.placement)
            assert not rules.barred(staying)
            without_gpu += any(not pod.grants for pod in plan.victims)
            for uid in (*leaving, *(pod.uid for pod in plan.victims)):
                ledger.release(uid)
            ledger.book(Booking.of(request, plan.placement))
    assert victim_counts.keys() == {None, 0, 1, 2} and without_gpu
