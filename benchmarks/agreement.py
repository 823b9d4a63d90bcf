"""The model of the hard rules against the real kube-scheduler: ``python -m benchmarks.agreement``.

It exits 1 if they disagree. The worlds are those of `tests/cluster/test_rules.py`, with more seeds.
"""

import argparse
import sys
from collections import Counter

from tabulate import tabulate

from tests.scheduling.rules.comparison import (
    FINER_INPUTS,
    LISTED_FIELDS,
    MAIN_INPUTS,
    decides_bindings,
    deciding_codes,
    direct_bindings,
    disagreements,
    wrong_bindings,
)
from tests.scheduling.rules.referee import referee
from tests.scheduling.rules.worlds import NODES, world

WORLDS_PER_CLUSTER = 25
"""Namespaces pile up, and each start of kube-scheduler has to list them."""


def hearings(seeds):
    for start in range(0, len(seeds), WORLDS_PER_CLUSTER):
        with referee() as real:
            for seed in seeds[start : start + WORLDS_PER_CLUSTER]:
                yield real.hear(world(seed))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--worlds", type=int, default=100, help="each has 120 pods")
    options = parser.parse_args()
    totals, deciding, unproven = Counter(), Counter(), [*MAIN_INPUTS, *FINER_INPUTS]
    undecided = LISTED_FIELDS
    for hearing in hearings(range(options.first_seed, options.first_seed + options.worlds)):
        lines = [*disagreements(hearing), *wrong_bindings(hearing)]
        direct = [node for _, node in direct_bindings(hearing)]
        print(f"seed {hearing.seed}: {len(lines)} disagreements", *lines, sep="\n", file=sys.stderr)
        created = [case for case in hearing.cases if case.stored]
        totals.update(
            {
                "pods": len(hearing.cases),
                "refused by admission": len(hearing.cases) - len(created),
                "pairs of a pod and a node": len(created) * (NODES + 1),
                "pairs that pass": sum(len(case.passed) for case in created),
                "on the allow-list": len(direct),
                "bound directly": sum(map(bool, direct)),
                "disagreements": len(lines),
            }
        )
        deciding += deciding_codes(hearing)
        undecided = [each for each in undecided if not decides_bindings(hearing, each)]
        if not lines:
            unproven = [each for each in unproven if not next(disagreements(hearing, each), None)]
    print(tabulate(totals.items(), tablefmt="rst"), end="\n\n")
    rows = [(code.label, number) for code, number in deciding.most_common()]
    print(tabulate(rows, ["Rule", "Pods for which it alone decided"], tablefmt="rst"), end="\n\n")
    print("Fields that the model could ignore unnoticed:", ", ".join(unproven) or "none")
    print("Listed fields that decided no direct Binding:", ", ".join(undecided) or "none")
    return int(totals["disagreements"] > 0)


if __name__ == "__main__":
    sys.exit(main())
