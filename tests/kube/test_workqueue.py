import asyncio
from collections import defaultdict

import pytest

from gpuctl.kube.client import ApiError
from gpuctl.kube.workqueue import WorkQueue
from tests import virtual_time
from tests.virtual_time import now_s, on_virtual_time, running


class Recorder:
    def __init__(self, outcome=lambda key: None, takes_s=0, **options):
        self.runs, self._outcome, self._takes_s = defaultdict(list), outcome, takes_s
        self.queue = WorkQueue("test", self._reconcile, **options)

    async def _reconcile(self, key):
        self.runs[key].append(round(now_s(), 3))
        await asyncio.sleep(self._takes_s)
        outcome = self._outcome(key)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


@on_virtual_time
async def test_a_key_added_many_times_runs_once_and_again_if_added_while_it_runs():
    work = Recorder(takes_s=2, workers=4)
    async with running(work.queue.run()):
        for _ in range(5):
            work.queue.add("a")
        await asyncio.sleep(1)
        work.queue.add("a")
        await asyncio.sleep(60)
        assert (work.runs, len(work.queue)) == ({"a": [0, 2]}, 0)


@on_virtual_time
async def test_a_failing_key_backs_off_however_often_it_is_added_and_harms_no_other(caplog):
    work = Recorder(
        lambda key: KeyError("a bug") if key == "bad" else None, first_retry_s=1, last_retry_s=4
    )
    async with running(work.queue.run()):
        for _ in range(120):
            work.queue.add("bad")
            work.queue.add("good")
            await asyncio.sleep(0.1)
    assert work.runs["bad"] == [0, 1, 3, 7, 11]
    assert len(work.runs["good"]) == 120
    assert len(caplog.records) == 1


@on_virtual_time
async def test_the_api_servers_retry_after_outlasts_the_backoff():
    work = Recorder(lambda key: ApiError(429, "slow down", retry_after_s=7))
    async with running(work.queue.run()):
        work.queue.add("a")
        await asyncio.sleep(15)
    assert work.runs["a"] == [0, 7, 14]


@on_virtual_time
async def test_the_earliest_request_wins_and_a_forgotten_key_leaves_nothing():
    work = Recorder(lambda key: 10)
    async with running(work.queue.run()):
        for after_s in (30, 5, 20):
            work.queue.add("a", after_s)
        await asyncio.sleep(16)
        work.queue.forget("a")
        await asyncio.sleep(60)
        assert (work.runs, len(work.queue)) == ({"a": [5, 15]}, 0)


@on_virtual_time
async def test_a_run_that_hangs_shows_in_the_longest_run():
    work = Recorder(takes_s=1000)
    async with running(work.queue.run()):
        assert work.queue.longest_run_s() == 0
        work.queue.add("a")
        await asyncio.sleep(90)
        assert work.queue.longest_run_s() == pytest.approx(90)


def test_a_leaked_task_fails_its_test():
    tasks = []

    async def leak():
        tasks.append(asyncio.create_task(asyncio.sleep(1)))

    with pytest.raises(AssertionError, match="left running"):
        virtual_time.run(leak())
