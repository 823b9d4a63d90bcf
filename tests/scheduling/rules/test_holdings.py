"""`simulate` refuses the pods that the webhook would, for what they would hold."""

import json

import pytest

from tests.operations.fleet import booked
from tests.running import as_stdin, run
from tests.scheduling.rules.drawing import thing
from tests.testbed import specs


@pytest.mark.parametrize(
    ("hard", "asked", "fits"),
    [
        ({"nvidia.com/gpu": "1"}, {"memory": "8Gi"}, True),
        ({"nvidia.com/gpu": "1"}, {"memory": "9Gi"}, False),
        ({"gpuctl.io/memory": "24Gi"}, {}, True),
        ({"gpuctl.io/memory": "23Gi"}, {}, False),
        ({"gpuctl.io/memory": "10Gi"}, {"annotations": {"gpuctl.io/memory": "2Gi"}}, True),
        ({"gpuctl.io/memory": "10Gi"}, {"annotations": {"gpuctl.io/memory": "3Gi"}}, False),
    ],
)
def test_a_new_pod_is_charged_beside_one_that_holds_half_a_card(hard, asked, fits):
    cards = specs.devices("n", 2)
    hard = {f"requests.{name}": amount for name, amount in hard.items()}
    objects = [
        specs.node("n", cards),
        specs.gpunode("n", cards),
        {"apiVersion": "v1"} | thing("ResourceQuota", "old", "default", spec={"hard": hard}),
        booked(specs.pod("old", memory="8Gi"), "n", 0, 8192),
        specs.pod("new", **asked),
    ]
    result = run("simulate", "-", "-o", "json", stdin=as_stdin(objects))
    assert json.loads(result.stdout), result.stderr
    assert ("old allows" not in result.stdout) == fits
