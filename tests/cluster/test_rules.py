"""The model of the hard rules, against the real API server and kube-scheduler."""

from collections import Counter

import pytest

from gpuctl.core.model.refusal import Code
from tests.scheduling.rules.comparison import (
    MAIN_INPUTS,
    deciding_codes,
    direct_bindings,
    disagreements,
    wrong_bindings,
)
from tests.scheduling.rules.referee import referee
from tests.scheduling.rules.worlds import world
from tests.testbed import tools

SEEDS = range(4)


@pytest.fixture(scope="module")
def hearings():
    if reason := tools.why_no_control_plane():
        pytest.skip(reason)
    with referee() as real:
        return [real.hear(world(seed)) for seed in SEEDS]


def test_each_pod_may_go_to_the_same_nodes(hearings):
    assert [line for each in hearings for line in disagreements(each)] == []


def test_each_direct_binding_is_to_a_node_that_kube_scheduler_passes(hearings):
    assert [line for each in hearings for line in wrong_bindings(each)] == []
    assert sum(bool(node) for each in hearings for _, node in direct_bindings(each)) > 50


def test_each_rule_alone_decides_some_case(hearings):
    deciding = sum(map(deciding_codes, hearings), Counter())
    assert set(deciding) == {
        *(Code.POD_AFFINITY, Code.POD_ANTI_AFFINITY, Code.TOPOLOGY_SPREAD, Code.HOST_PORT),
        *(Code.VOLUME_CLAIM, Code.VOLUME_NODE, Code.VOLUME_IN_USE, Code.VOLUME_LIMIT),
        *(Code.QUOTA, Code.LIMIT_RANGE, Code.RUNTIME_CLASS),
    }


@pytest.mark.parametrize("field", MAIN_INPUTS)
def test_a_model_that_ignored_a_field_would_be_caught(hearings, field):
    assert any(next(disagreements(each, blind_to=field), None) for each in hearings)
