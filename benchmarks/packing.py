"""How tightly each policy packs: ``python -m benchmarks.packing TRACES [PART...]``."""

import argparse
import csv
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from tabulate import tabulate

from benchmarks import chart, protocol
from gpuctl.core.policies import make_policy
from gpuctl.core.policies.lookahead.policy import Lookahead
from tests.core.generated import churn, fill, memory_only, shares_and_cards

# Each term of the default policy, and the weights that turn it off.
TERMS = {
    "waste": {"waste": 0},
    "cpu": {"cpu": 0},
    "memory": {"memory": 0},
    "urgency": {"urgency_power": 0},
    "scarcity": {"scarcity": 0},
    "groups": {"groups": 0},
    "unseen": {"unseen": 0},
    "cpu_blocks": {"cpu_blocks": 0},
    "tightness": {"tightness": 0},
}
CASES = {
    "memory-only shares, mixed cards": lambda seed, p: fill(*memory_only(seed), p),
    "the same on 4 nodes": lambda seed, p: fill(*memory_only(seed, 4), p),
    "the same under churn": lambda seed, p: churn(*memory_only(seed, 24, 8), p),
    "shares and whole cards": lambda seed, p: fill(*shares_and_cards(seed), p),
    "those on 4 nodes": lambda seed, p: fill(*shares_and_cards(seed, 4), p),
    "those under churn": lambda seed, p: churn(*shares_and_cards(seed, 24, 8), p),
}


def _policy(name):
    if name not in TERMS:
        return make_policy(name)
    weights = replace(Lookahead.weights, **TERMS[name])
    return type("Without", (Lookahead,), {"weights": weights})()


def _on_trace(folder, policy, trace, seed):
    return protocol.run(*protocol.read(folder, trace), seed, _policy(policy))


def _on_case(case, policy, seed):
    return CASES[case](seed, make_policy(policy))


def _means(pool, folder, policy, seeds):
    """By trace: percent allocated, and percent arrived at the first refusal."""
    runs = [[pool.submit(_on_trace, folder, policy, t, s) for s in seeds] for t in protocol.TRACES]
    return np.array([[run.result() for run in row] for row in runs]).mean(axis=1).T


def _show(header, rows):
    print(tabulate(rows, header, tablefmt="rst", disable_numparse=True), end="\n\n", flush=True)


def _row(name, values, digits):
    return [name, *(f"{value:.{digits}f}" for value in (*values, np.mean(values)))]


def traces(pool, options):
    with Path(options.traces, "published.csv").open() as table:
        published = {}
        for row in csv.DictReader(table):
            if row["arrived_pct"] == str(protocol.ARRIVED_PERCENT):
                published.setdefault(row["policy"], {})[row["trace"]] = float(row["mean"])
    published = {name: [means[t] for t in protocol.TRACES] for name, means in published.items()}
    ours = {
        name: _means(pool, options.traces, name, options.seeds)
        for name in ("binpack", "fgd", "lookahead")
    }
    ratios = (100 - ours["lookahead"][0]) / (100 - ours["fgd"][0])
    rows = [
        _row("Allocated %, FGD as published", published["FGD"], 2),
        *(_row(f"Allocated %, {name}", means[0], 2) for name, means in ours.items()),
        _row("Unallocated, lookahead / fgd", ratios, 3),
        *(_row(f"First refusal %, {name}", ours[name][1], 1) for name in ("fgd", "lookahead")),
    ]
    _show(["", *protocol.TRACES, "mean"], rows)
    if options.chart:
        allocated = published | {"gpuctl": ours["lookahead"][0]}
        Path(options.chart).write_text(chart.unallocated(allocated, protocol.TRACES))


def ablation(pool, options):
    allocated, refusals = _means(pool, options.traces, "fgd", options.seeds)
    rows = []
    for name in ("lookahead", *TERMS):
        own_allocated, own_refusals = _means(pool, options.traces, name, options.seeds)
        ratios = (100 - own_allocated) / (100 - allocated)
        later = own_refusals - refusals
        rows.append(
            [
                name if name in TERMS else "nothing",
                f"{ratios.mean():.3f}",
                f"{ratios.max():.3f}",
                f"{later.mean():+.1f}",
                f"{later.min():+.1f}",
            ]
        )
    _show(["Left out", "Mean ratio", "Worst ratio", "Mean refusal", "Worst refusal"], rows)


def generated(pool, options):
    rows, policies = [], ("binpack", "lookahead")
    for case in CASES:
        runs = [
            [pool.submit(_on_case, case, name, seed) for seed in range(40)] for name in policies
        ]
        rows.append([case, *(f"{np.mean([run.result() for run in each]):.2f}" for each in runs)])
    _show(["Allocated %", *policies], rows)


def main():
    parts = {part.__name__: part for part in (traces, generated, ablation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", help="the folder of the traces' CSV files")
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(42, 52))
    parser.add_argument("--chart", help="write an SVG chart to this file")
    options = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        for name in options.parts or parts:
            parts[name](pool, options)


if __name__ == "__main__":
    main()
