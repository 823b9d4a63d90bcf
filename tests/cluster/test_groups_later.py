"""The tests of `test_groups` again, with the gates that Kubernetes 1.36 turns on."""

from tests.cluster.test_groups import *  # noqa: F403
from tests.testbed.tools import LATER_GATES

GATES = LATER_GATES
