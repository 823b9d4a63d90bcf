"""The manual's recipes do what their comments say."""

from collections import Counter

import pytest

from tests.running import ROOT, simulate


@pytest.mark.parametrize(
    ("recipe", "nodes", "placed", "pending"),
    [
        ("inference", "4xt4:1", 3, 0),
        ("notebooks", "4xt4:1", 2, 1),
        ("training", "4xt4:1", 4, 0),
        ("training", "1xt4:2", 2, 2),
        ("training", "1xt4:1", 0, 4),
    ],
)
def test_a_recipe_starts_the_pods_that_it_says(recipe, nodes, placed, pending):
    report = simulate(ROOT / f"examples/recipes/{recipe}.yaml", "--nodes", nodes)
    assert Counter(pod["state"] for pod in report["pods"]) == Counter(
        placed=placed, pending=pending
    )
