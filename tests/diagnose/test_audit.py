"""`gpuctl audit` names the namespaces that hold more than a quota allows."""

import json

import pytest

from tests.operations.fleet import booked
from tests.running import as_stdin, run
from tests.testbed import specs

CARDS, MEMORY = "requests.nvidia.com/gpu", "requests.gpuctl.io/memory"


def findings(held_mib, hard, used=None, **spec):
    """A pod that holds 954 MiB wrote 1G, which is a little less."""
    cards = specs.devices("n", 4)
    pods = [
        booked(specs.pod(f"p{index}", memory="1G" if mib == 954 else f"{mib}Mi"), "n", index, mib)
        for index, mib in enumerate(held_mib)
    ]
    quota = {
        "apiVersion": "v1",
        "kind": "ResourceQuota",
        "metadata": {"name": "old", "namespace": "default"},
        "spec": {"hard": hard, **spec},
        "status": {"used": used or {}},
    }
    objects = [specs.node("n", cards), specs.gpunode("n", cards), quota, *pods]
    result = run("audit", "--from", "-", "-o", "json", stdin=as_stdin(objects))
    found = [each["message"] for each in json.loads(result.stdout)["findings"]]
    assert result.exit_code == len(found[:1])
    return found


@pytest.mark.parametrize(
    ("held_mib", "hard", "used", "over"),
    [
        ([16384, 16384], {CARDS: "0"}, {}, "2 cards"),
        ([8192, 8192], {CARDS: "1"}, {}, None),
        ([8192, 8192, 4096], {CARDS: "1"}, {}, "1.25 cards"),
        ([8192], {CARDS: "1"}, {CARDS: "1"}, "1.5 cards"),
        ([], {CARDS: "1"}, {CARDS: "2"}, None),
        ([16384], {MEMORY: "1Gi"}, {}, "16384 MiB"),
        ([954, 954], {MEMORY: "2G"}, {}, None),
    ],
)
def test_a_quota_is_compared_with_what_is_held(held_mib, hard, used, over):
    found = findings(held_mib, hard, used)
    assert [each.startswith(f"default holds {over}") for each in found] == ([True] if over else [])


def test_a_quota_counts_only_the_pods_in_its_scope():
    assert findings([16384], {CARDS: "0"}, scopes=["Terminating"]) == []
