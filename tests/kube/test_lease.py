"""Leader election, on a virtual clock."""

import asyncio

from gpuctl.kube.lease import Election
from tests.fake_api import FakeApi
from tests.virtual_time import on_virtual_time, running


class Candidate:
    """Its own view of one API server, which can be cut off."""

    def __init__(self, api, name):
        self.client, self.terms = FakeApi(), 0
        self.client._answer = api._answer
        self.election = Election(self.client, "ns", "lease", name)

    async def lead(self):
        self.terms += 1
        await asyncio.Event().wait()

    def run(self):
        return self.election.run(self.lead)


@on_virtual_time
async def test_a_leader_that_is_cut_off_stops_before_the_standby_starts():
    api = FakeApi()
    one, other = Candidate(api, "one"), Candidate(api, "other")
    async with running(one.run(), other.run()):
        await asyncio.sleep(60)
        assert (one.terms, other.terms) == (1, 0)
        one.client.fail("GET", "leases", "hang")
        seen = []
        for _ in range(300):
            await asyncio.sleep(0.1)
            now = (one.election.leading, other.election.leading)
            seen += [now] if [now] != seen[-1:] else []
        assert seen == [(True, False), (False, False), (False, True)]


@on_virtual_time
async def test_a_leader_that_stops_cleanly_is_replaced_at_once():
    api = FakeApi()
    one, other = Candidate(api, "one"), Candidate(api, "other")
    async with running(one.run()):
        await asyncio.sleep(1)
    async with running(other.run()):
        await asyncio.sleep(1)
        assert other.terms == 1
