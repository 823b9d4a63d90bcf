"""Small clusters on which the cheapest fleet that the scheduler allows is the wrong answer."""

from pathlib import Path

import pytest

from tests.running import plan, run

FOLDER = Path(__file__).with_name("cases")


@pytest.fixture(autouse=True)
def in_the_folder(monkeypatch):
    monkeypatch.chdir(FOLDER)


def planned(command):
    words = command.split()
    return plan(*words, *(() if "--prices" in words else ("--prices", "prices.csv")))["plan"]


def costs(found):
    return found["hourlyCost"]["now"], found["hourlyCost"]["planned"]


def printed(command):
    return " ".join(run("plan", *command.split()).stdout.split())


@pytest.mark.parametrize(
    ("command", "hourly"),
    [
        ("smaller-card.yaml", 58.952),
        ("slower-card.yaml --usage slower-card-usage.csv", 58.952),
        ("arm.yaml", 0.946),
        ("spot.yaml", 185.12),
        ("replicas.yaml --usage replicas-usage.csv", 2.4144),
        ("reserved.yaml --prices reserved-prices.csv", 47.56),
        ("reserved-buy.yaml --prices reserved-prices.csv", 133.86),
        ("pinned.yaml --prices ri-prices.csv", 126.38),
        ("pinned.yaml", 220.16),
        ("night.yaml", 15.648),
        ("cron.yaml", 55.04),
        ("gated.yaml", 110.08),
        ("karpenter-taint.yaml", 0.526),
        ("nodepool.yaml", 55.04),
        ("two.yaml --usage zero-usage.csv", 1.052),
        ("adopt.yaml --usage adopt-usage.csv", 7.824),
    ],
)
def test_no_safe_change_saves_cash(command, hourly):
    found = planned(command)
    assert costs(found) == (hourly, hourly)
    assert [key for key in ("remove", "add", "moves", "resize", "actions") if found[key]] == []


@pytest.mark.parametrize(
    ("command", "allow", "saving", "pods"),
    [
        ("smaller-card.yaml", "model", 51.128, 1),
        ("spot.yaml", "spot", 105.12, 3),
        ("arm.yaml", "model,arch", 0.106, 1),
    ],
)
def test_a_riskier_step_is_priced_apart_and_allow_takes_it(command, allow, saving, pods):
    found = planned(command)
    entry = {"allow": allow, "hourlySaving": saving, "pods": pods}
    assert entry in (*found["further"], found["furtherTogether"])
    now, then = costs(planned(f"{command} --allow {allow}"))
    assert now - then == pytest.approx(saving)


def test_busy_pods_share_no_card_whatever_is_allowed():
    for name in ("slower-card", "replicas"):
        found = planned(f"{name}.yaml --usage {name}-usage.csv --allow model,spread")
        assert (found["resize"], found["heldBack"][0]["code"]) == ([], "busy")


def test_an_idle_reserved_node_is_capacity_and_no_saving():
    freed = planned("reserved.yaml --prices reserved-prices.csv")["commitments"]["freed"]
    assert (len(freed["nodes"]), freed["gpus"], freed["hourly"]) == (1, 8, 23.78)


@pytest.mark.parametrize(
    ("name", "code", "pods", "kept"),
    [("night", "autoscaled", 14, 14), ("cron", "cron-job", 1, 0), ("gated", "gated", 1, 1)],
)
def test_demand_that_may_come_is_named_and_keeps_the_room_that_there_is(name, code, pods, kept):
    (entry,) = planned(f"{name}.yaml")["standby"]
    assert (entry["code"], entry["pods"], entry["roomKeptFor"]) == (code, pods, kept)
    text = printed(f"{name}.yaml --prices prices.csv")
    assert text.startswith("At this moment's demand") and entry["workload"] in text


def test_a_traces_jobs_that_never_overlap_need_one_node():
    found = plan("trace-pods.csv", "--type", "8xh100")["plan"]
    assert [each["count"] for each in found["add"]] == [1]


@pytest.mark.parametrize(("name", "hourly"), [("gke-n1", (13.66, 12.9)), ("k3s", (18, 2))])
def test_a_label_that_does_not_fix_the_cards_does_not_fix_the_price(name, hourly):
    assert costs(planned(f"{name}.yaml --prices {name}-prices.csv")) == hourly


def test_a_row_that_is_not_used_is_named():
    (warning,) = plan("k3s.yaml", "--prices", "k3s-prices.csv")["warnings"]
    assert "no node has the price of k3s, so it is not used" in warning


def test_a_metric_that_is_not_memory_is_refused():
    result = run("plan", "two.yaml", "--usage", "wrong-metric.json")
    assert (result.exit_code, "'DCGM_FI_DEV_GPU_UTIL' is not" in result.stderr) == (2, True)


@pytest.mark.parametrize("command", ["two.yaml zero-usage.csv", "owned.yaml owned-usage.csv"])
def test_no_patch_is_written_that_is_unsafe_or_would_not_last(command, tmp_path):
    dump, usage = command.split()
    found = planned(f"{dump} --usage {usage} --patches {tmp_path}")
    assert (found["resize"], len(found["heldBack"]), list(tmp_path.iterdir())) == ([], 2, [])


def test_two_clusters_are_planned_apart_and_added_up():
    flags = "--prices", "two-clusters-prices.csv"
    report = plan("cluster-eks.yaml", "cluster-gke.yaml", *flags)
    assert [costs(each["plan"]) for each in report["clusters"]] == [(3.91, 3.91), (3.5, 3.5)]
    assert (costs(report["plan"]), report["plan"]["moves"]) == ((7.41, 7.41), [])
    assert [pod["name"] for pod in report["pods"]].count("asr-0") == 2
    named = plan("--cluster", "us=cluster-eks.yaml", "--cluster", "eu=cluster-gke.yaml", *flags)
    assert [each["plan"]["cluster"] for each in named["clusters"]] == ["us", "eu"]


def test_what_keeps_a_node_has_a_price_an_owner_and_a_fix():
    (blocker,) = planned("pinned.yaml")["blockers"]
    assert (blocker["code"], blocker["hourly"], blocker["owners"]) == (
        "local-data",
        165.12,
        ["prod"],
    )
    assert len(blocker["pods"]) == 4 and "safe-to-evict" in blocker["fix"]
    assert "4 pods left in place" in printed("pinned.yaml --prices prices.csv")


def test_a_node_pools_limit_caps_what_is_bought():
    found = planned("nodepool.yaml")
    assert (len(found["unplaced"]), found["cannotSuffice"]) == (1, True)
    assert found["capsReached"] == ["NodePool gpu's limit of 8 nvidia.com/gpu"]
