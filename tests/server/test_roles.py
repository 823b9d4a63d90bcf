"""What the webhook says of roles and segments."""

import pytest

from gpuctl.errors import InputError
from gpuctl.objects.meta import typed
from gpuctl.objects.pods import Pod
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.webhook import mutation
from gpuctl.server.webhook.members import check_member
from tests.simulator.test_roles import INDEX, role


def test_sizes_that_do_not_divide_and_a_missing_index_are_refused():
    with pytest.raises(InputError, match="3 does not divide 4; begin with the largest"):
        mutation.admit(role("w", 1, 4, segments="rack=4,host=3")[0], {})
    (member,) = role("w", 1, 4, segments="rack=4")
    assert mutation.admit(member, {}) == []
    del member["metadata"]["labels"][INDEX]
    with pytest.raises(InputError, match="this pod has none; use a Job with completionMode"):
        mutation.admit(member, {})


def test_a_member_must_agree_with_its_own_role_alone():
    def member(*arguments, **terms):
        return typed(role(*arguments, **terms)[0], Pod, "the pod")

    state = ClusterState()
    state.set_pod(member("w", 1, 4, segments="rack=4"))
    assert check_member(state.groups, "default", member("x", 1, 2, segments="rack=2")) == []
    with pytest.raises(InputError, match=r"role-segments of the role w \(rack=2, rack=4\)"):
        check_member(state.groups, "default", member("w", 1, 4, segments="rack=2"))
