"""Random teams, groups, crashes and failed calls, with the promises checked at every step."""

import random
from asyncio import sleep
from collections import Counter

import pytest

from tests.server.crowd import crowded
from tests.testbed.specs import member
from tests.virtual_time import now_s, on_virtual_time

TEAMS = ("red", "blue", "green")


class Story:
    """Jobs of equal pods. An evicted job is made again, as its controller would."""

    def __init__(self, rig, crowd, rng):
        self.rig, self.crowd, self.rng = rig, crowd, rng
        self.jobs, self.runs, self._partial_since_s, self._judged = {}, Counter(), {}, 0
        self.guaranteed = {team: rng.choice([0, 2, 3]) for team in TEAMS}
        self.limits = {team: self.guaranteed[team] + rng.choice([4, 9]) for team in TEAMS}
        self._used, self._victims = Counter(), set()
        for team in TEAMS:
            quota = {"guaranteed": self.guaranteed[team], "limit": self.limits[team]}
            rig.add_queue(team, quota, minRuntimeSeconds=rng.choice([0, 20]))

    def submit(self, name):
        rng = self.rng
        written = {"namespace": rng.choice([*TEAMS, "default"]), "priority": rng.choice([0, 0, 5])}
        size = rng.choice([1, 1, 2, 3, 4])
        written |= rng.choice([{"compute": 50}, {"compute": 100}, {"gpu": 1}])
        self.jobs[name] = (
            size,
            written | (member(name, size) if size > 1 else {}),
            rng.uniform(20, 90),
        )
        self._create(name)

    def _create(self, job):
        size, written, lifetime_s = self.jobs[job]
        self.runs[job] += 1
        self.crowd.job(f"{job}.{self.runs[job]}", size, **written)
        self.crowd.lifetimes_s |= {f"{job}.{self.runs[job]}-{n}": lifetime_s for n in range(size)}

    def _team_and_cost(self, pod):
        written = self.jobs[pod.partition(".")[0]][1]
        return written["namespace"], written.get("compute", 100) / 100

    def left(self):
        return set(self.jobs) - {name.partition(".")[0] for name in self.crowd.finished}

    def check(self):
        rig, crowd = self.rig, self.crowd
        assert not rig.overbooked()
        self._check_victims()
        pods, held, self._used = rig.api.pods, Counter(), Counter()
        for name, raw in pods.items():
            team, cost = self._team_and_cost(name)
            held[team] += cost * bool(raw["spec"].get("nodeName"))
        assert all(held[team] <= self.limits[team] for team in TEAMS)
        bound = crowd.bound()
        for team, cost in map(self._team_and_cost, bound):
            self._used[team] += cost
        running = Counter(name.rpartition("-")[0] for name in bound)
        for job in self.left():
            run, size = f"{job}.{self.runs[job]}", self.jobs[job][0]
            if 0 < running[run] < size:
                assert now_s() - self._partial_since_s.setdefault(run, now_s()) < 150, run
            present = [name for name in pods if name.startswith(f"{run}-")]
            if len(present) < size and not running[run]:
                crowd.delete(*present)
                self._create(job)

    def _check_victims(self):
        """A queue that lost a pod had more than its guarantee, unless the pod was for itself."""
        for event in self.rig.api.all_events[self._judged :]:
            name = event["involvedObject"]["name"]
            team, run = self._team_and_cost(name)[0], name.rpartition("-")[0]
            if run not in self._victims and event["reason"] == "Reclaimed":
                assert self._used[team] > self.guaranteed.get(team, 0), event
            self._victims.add(run)
        self._judged = len(self.rig.api.all_events)


@pytest.mark.parametrize("seed", range(12))
@on_virtual_time
async def test_every_promise_holds_and_every_job_runs_in_the_end(seed):
    rng = random.Random(seed)
    async with crowded(a=(4,), b=(2,), c=(3,)) as (rig, crowd):
        story = Story(rig, crowd, rng)
        crowd.check = story.check
        for number in range(16):
            story.submit(f"job{number}")
            if rng.random() < 0.3:
                part = rng.choice(["binding", "eviction"])
                rig.api.fail("POST", part, rng.choice([429, 500, "landed"]), times=1)
            await sleep(rng.choice([0.3, 0.502, 5, 20]))
            if rng.random() < 0.2:
                await crowd.crash()
        while story.left():
            assert now_s() < 3000, (story.left(), crowd.reasons)
            await sleep(10)
        # Reclaim that cycled would restart some job again and again.
        assert max(story.runs.values()) <= 6
        assert rig.assumed() == {}
