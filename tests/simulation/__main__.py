"""Playing many seeds: ``python -m tests.simulation FIRST COUNT``.

With ``--shrink``, each seed that fails is cut down to a short story, and printed with its log.
"""

import argparse
import gc
import logging
import time
from collections import Counter

from tests.simulation.story import shrink, tell
from tests.simulation.world import play


def short_story(story, promise):
    """The shortest story found that breaks the same promise, and what happened in it."""

    def fails(shorter):
        return any(each.startswith(promise) for each in play(shorter).oracle.violations)

    story = shrink(story, fails)
    world = play(story)
    return "\n".join([str(story), *world.log[:300], *world.oracle.violations])


def main(first, count, shrinks):
    totals, failed = Counter(), 0
    for seed in range(first, first + count):
        world = play(story := tell(seed))
        totals += world.counts
        if violations := world.oracle.violations:
            failed += 1
            print(f"Seed {seed} breaks promise {violations[0]}", flush=True)
            if shrinks:
                print(short_story(story, violations[0][:2]), flush=True)
    print(f"{count:,} seeds, {failed:,} failed: {dict(sorted(totals.items()))}")
    print(f"{time.process_time():,.0f} CPU s")
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--shrink", dest="shrinks", action="store_true")
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)
    logging.getLogger().addHandler(logging.NullHandler())
    raise SystemExit(bool(main(**vars(parser.parse_args()))))
