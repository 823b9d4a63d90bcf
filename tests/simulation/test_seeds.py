"""Seeded worlds keep every promise, replay exactly, and show up faults that are put back."""

import os
import subprocess
import sys

import pytest

from tests.running import ROOT
from tests.simulation.__main__ import short_story
from tests.simulation.faults import FAULTS
from tests.simulation.story import tell
from tests.simulation.world import play

SEEDS, _PER_TEST = 200, 10
ONCE_FAILED = [
    *(578, 1140, 1162, 1245, 1812, 1952, 1995, 2031, 2098, 2514, 2531, 2660, 4040, 4507),
    *(4572, 5021, 5339, 5442, 5444, 5775, 6042, 6264, 6359, 7300, 7508, 7991, 8385),
    *(6588, 8965, 9091, 9241, 9883, 10466, 11347, 13246, 14595, 14860, 15480, 15606),
    *(2904, 4035, 5039, 5187, 6936, 8794),
    *(16154, 16857, 17491, 18133, 18492),
]


@pytest.mark.parametrize("first", range(0, SEEDS, _PER_TEST))
def test_no_promise_is_broken(first):
    for seed in range(first, first + _PER_TEST):
        fix = f"see it with `python -m tests.simulation {seed} 1 --shrink`"
        assert not play(tell(seed)).oracle.violations, fix


@pytest.mark.parametrize("seed", ONCE_FAILED)
def test_a_later_seed_that_once_broke_one_keeps_them(seed):
    assert not play(tell(seed)).oracle.violations


def test_a_seed_replays_exactly_in_another_process():
    program = (
        "from tests.simulation.world import play; from tests.simulation.story import tell\n"
        "for seed in range(3): print(*play(tell(seed)).log, sep='\\n')"
    )
    here = "".join(f"{line}\n" for seed in range(3) for line in play(tell(seed)).log)
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    command = [sys.executable, "-c", program]
    there = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert there.stdout == here and here.count("Running") > 10


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.put_back.__name__)
def test_a_fault_that_is_put_back_is_caught(fault, monkeypatch):
    """The seed that is known to show it goes first, and any of CI's will do."""
    fault.put_back(monkeypatch)
    for seed in (fault.seed, *range(SEEDS)):
        if any(each.startswith(f"{fault.promise}:") for each in play(tell(seed)).oracle.violations):
            return
    pytest.fail("no seed shows it")


def test_a_failing_seed_is_shrunk_to_a_short_story(monkeypatch):
    fault = FAULTS[0]
    fault.put_back(monkeypatch)
    told = short_story(story := tell(fault.seed), f"{fault.promise}:").splitlines()
    assert 0 < sum(" s  " in line for line in told) <= 4 < len(story.steps)
    assert told[-1].startswith(f"{fault.promise}: ")
