import time

import pytest
from freezegun import freeze_time

from gpuctl.controller.liveness import Liveness


class Fleet:
    def __init__(self, clock, size):
        self.clock, self.liveness, self.beat = clock, Liveness(40, lambda: time.monotonic()), 0
        self.ready = {f"n{number}": None for number in range(size)}

    def run(self, seconds, silent=(), connected=True):
        for _ in range(seconds // 10):
            self.beat -= 600  # the agents' clocks are of no account
            for node in self.ready.keys() - set(silent):
                self.liveness.see(node, self.beat, news=True)
            self.ready |= self.liveness.judge(self.ready, connected=connected)
            self.clock.tick(10)
        return sorted(node for node, ready in self.ready.items() if not ready)


@pytest.fixture
def fleet():
    with freeze_time() as clock:
        made = Fleet(clock, 5)
        assert made.run(10) == []
        yield made


def test_a_silent_agent_is_not_ready_after_the_grace_and_returns_unaided(fleet):
    assert fleet.run(40, silent=["n1"]) == []
    assert fleet.run(10, silent=["n1"]) == ["n1"]
    assert fleet.run(10) == []


def test_when_most_stall_at_once_the_api_server_is_suspected(fleet):
    assert fleet.run(200, silent=fleet.ready) == []
    assert fleet.liveness.suspects_api_server
    assert fleet.run(30, silent=["n4"]) == []
    assert fleet.run(30, silent=["n4"]) == ["n4"]


def test_the_suspicion_ends_unless_the_controller_itself_is_cut_off(fleet):
    assert fleet.run(1000, silent=fleet.ready, connected=False) == []
    assert len(fleet.run(500, silent=fleet.ready)) == 5


def test_a_new_leader_does_not_revive_a_node_by_an_old_lease():
    liveness = Liveness(40, lambda: time.monotonic())
    liveness.see("n", "long ago", news=False)
    assert liveness.judge({"n": False}, connected=True) == {}


def test_an_agent_that_said_goodbye_gets_no_grace_even_while_others_stall(fleet):
    assert fleet.run(60, silent=fleet.ready) == []
    fleet.liveness.stopped.add("n1")
    assert fleet.run(10, silent=fleet.ready) == ["n1"]
    assert fleet.run(10) == []
