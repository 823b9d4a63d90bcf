import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpuctl import Booking, Ledger, Placement, describe, place
from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import MigSlice
from tests.making import code, machine, offer, request


def one_card(preset):
    host = machine(preset)
    return replace(host, cards=host.cards[:1], links=())


def slice_of(profile, **written):
    return request(annotations={"gpuctl.io/mig": profile}, **written)


@pytest.mark.parametrize("profiles", [("3g.40gb", "4g.40gb"), ("1g.10gb", "2g.20gb", "4g.40gb")])
def test_small_slices_leave_room_for_the_large(profiles):
    ledger = Ledger([one_card("8xh100-mig")])
    assert {code(offer(ledger, slice_of(name), "lookahead")) for name in profiles} == {"fits"}


def test_fragmentation_is_named_and_avoided():
    host = one_card("2xa100-mig")
    ledger = Ledger([host])
    for start in (0, 1, 5):
        grants = (Grant("main", host.cards[0].uuid, 9728, 14, MigSlice("1g.10gb", start, 1)),)
        ledger.book(Booking(uid=str(start), name=f"at-{start}", node="n", grants=grants))
    refused = place(ledger, slice_of("3g.40gb"))
    assert code(refused) == "mig-fragmented"
    assert [each.start for each in refused.nearest.blockers] == [5]
    assert "at 5" in describe(refused)
    assert place(ledger, slice_of("1g.10gb")).grants[0].mig.start in (4, 6)


def test_auto_takes_the_smallest_slice_that_covers_the_limits():
    ledger = Ledger([one_card("2xa100-mig")])
    for written, profile in (
        ({}, "1g.10gb"),
        ({"memory": "15Gi"}, "1g.20gb"),
        ({"compute": 40}, "3g.40gb"),
    ):
        assert place(ledger, slice_of("auto", **written)).grants[0].mig.profile == profile
    assert code(place(ledger, request(memory="1Gi"))) == "mig-only"
    assert "1g.10gb" in describe(place(ledger, slice_of("1g.5gb")))


@given(
    st.sampled_from(["2xa30-mig", "2xa100-mig", "8xh100-mig"]),
    st.lists(st.integers(-8, 40), max_size=40),
)
def test_slices_are_legal_never_overlap_and_are_refused_only_without_a_place(preset, steps):
    host = one_card(preset)
    ledger, profiles, held = Ledger([host]), host.cards[0].mig.profiles, {}
    for step in steps:
        if step < 0:
            if held:
                ledger.release(uid := list(held)[step % len(held)])
                del held[uid]
            continue
        profile = profiles[step % len(profiles)]
        taken = {n for each in held.values() for n in range(each.start, each.start + each.size)}
        rivals = [
            s
            for s in held.values()
            if s.profile == profile.name or ("+me" in s.profile and "+me" in profile.name)
        ]
        starts = [s for s in profile.starts if taken.isdisjoint(range(s, s + profile.size))]
        outcome = offer(ledger, wanted := slice_of(profile.name))
        assert isinstance(outcome, Placement) == (bool(starts) and len(rivals) < profile.max_count)
        if isinstance(outcome, Placement):
            made = held[wanted.uid] = outcome.grants[0].mig
            assert (made.profile, made.size, made.start in starts) == (
                profile.name,
                profile.size,
                True,
            )
