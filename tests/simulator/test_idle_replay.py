"""`--replay --activity`: trying a threshold for idle pods on a trace of use."""

import pytest

from gpuctl.inputs.activity import read_idle_spells
from tests.running import as_stdin, run, simulate
from tests.simulator.test_questions import cluster
from tests.simulator.test_sharing import TRACE
from tests.testbed.specs import gpuqueue

HOUR_S = 3600
QUEUE = gpuqueue("default", idle={"afterSeconds": 1800, "action": "Reclaim"})


def samples(use):
    """Of the pod `notebook`, each minute for six hours."""
    rows = (f"notebook,{at_s},{use(at_s)}" for at_s in range(0, 6 * HOUR_S + 1, 60))
    return "\n".join(["name,time,utilization", *rows])


def rests(at_s):
    return 0 if HOUR_S < at_s <= 4 * HOUR_S else 40


@pytest.fixture
def replayed(tmp_path):
    def play(use, *others, queue=QUEUE):
        rows = [TRACE, f"notebook,1,1,1,1000,0,{6 * HOUR_S}", *others]
        (trace := tmp_path / "trace.csv").write_text("\n".join(rows))
        (activity := tmp_path / "use.csv").write_text(samples(use))
        objects = [*cluster(a=(1,)), queue]
        return simulate(trace, "--replay", "--activity", activity, objects=objects)

    return play


def test_an_idle_pod_gives_way_after_its_notice_and_its_owner_waits_for_the_card(replayed):
    report = replayed(rests, f"batch,1,1,1,1000,10,{3 * HOUR_S + 10}")
    gone_s = HOUR_S + 1800 + 60 + 30  # idle, then warned, then stopping
    assert report["pods"][0]["waitedSeconds"] == gone_s - 10
    assert report["replay"]["idle"] == {
        "pods": 1,
        "bookedGpuHours": 6,
        "freedGpuHours": round((4 * HOUR_S - gone_s) / HOUR_S, 2),
        "evictions": 1,
        "restarts": 1,
        "meanWaitSeconds": gone_s - HOUR_S,
        "maxWaitSeconds": gone_s - HOUR_S,
    }
    assert report["replay"]["lostGpuHours"] == 0


def test_nobody_goes_at_light_use_or_while_nobody_waits_or_under_warn(replayed):
    batch, warns = "batch,1,1,1,1000,10,20", gpuqueue("default", idle={"afterSeconds": 1800})
    reports = replayed(lambda _: 0.1, batch), replayed(rests), replayed(rests, batch, queue=warns)
    assert [each["replay"]["evictions"] for each in reports] == [0, 0, 0]
    assert "action: Reclaim" in reports[2]["warnings"][0]


def test_a_gap_a_blank_a_change_in_memory_and_another_busy_card_are_all_busy(tmp_path):
    rows = ["0,0,5", "10,0,5", "20,0,6", "30,0,6", "40,NaN,6", "50,0,6", "99,0,6", "109,0,6"]
    rows += ["119,0,3", "119,1%,3"]
    text = "\n".join(["name,time,utilization,memory", *(f"p,{row}" for row in rows)])
    (path := tmp_path / "use.csv").write_text(text)
    assert read_idle_spells(str(path)) == {"p": [(0, 10), (20, 30), (40, 50), (99, 109)]}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("name,time\np,0", "the column utilization is missing"),
        ("name,time,utilization\np,0,-1", "line 2: utilization is '-1'; write a number"),
        ("name,time,utilization\np,noon,0", "line 2: time is 'noon'"),
        ("name;time;utilization\np;1.800;0", "'1.800' may be a fraction or thousands"),
        ("name,time,utilization\n", "has a header and no rows"),
        ("name,time,utilization\nother,0,0", "names no pod of the trace: it has other"),
    ],
)
def test_a_mistake_gets_its_place_and_its_fix(tmp_path, text, words):
    (trace := tmp_path / "trace.csv").write_text(f"{TRACE}\np,1,1,1,1000,0,9")
    (path := tmp_path / "use.csv").write_text(text)
    asked = ("simulate", "-", trace, "--replay", "--activity", path)
    result = run(*asked, stdin=as_stdin(cluster(a=(1,))))
    assert result.exit_code == 2 and words in " ".join(result.stderr.split())
