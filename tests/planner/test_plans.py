"""Plans are as cheap as is known to be possible, and an independent checker replays them."""

import subprocess
import sys

import pytest

from tests import checker, cut_fleets, fleets, stress_fleets
from tests.fleets import ZONE, bind, machine, replica
from tests.running import ROOT, as_stdin, plan, run, states
from tests.testbed import specs

PRICES = fleets.EXAMPLE / "prices.csv"


@pytest.fixture
def priced(tmp_path):
    def write(**rows):
        lines = (f"{name},{row}" + "," * isinstance(row, int | float) for name, row in rows.items())
        (path := tmp_path / "prices.csv").write_text("\n".join(["type,hourly,max_nodes", *lines]))
        return "--prices", path

    return write


def checked(objects, *flags):
    report = plan(*flags, objects=objects)
    checker.check_plan(objects, report)
    checker.check_actions(objects, report)
    return report["plan"] | report["plan"]["hourlyCost"] | {"report": report}


def added(found):
    return sorted(each["type"] for each in found["add"] for _ in range(each["count"]))


def waiting(number, trait="plain", app="w", **size):
    return [replica(app, n, trait, **size) for n in range(number)]


@pytest.mark.parametrize("seed", range(8))
def test_a_plan_for_a_generated_fleet_breaks_no_rule(seed, priced):
    flags = *priced(small=1.2, medium=2.1, large=3.9), "--no-further"
    found = checked(fleets.generated(seed), *flags)
    assert found["planned"] < found["now"]


@pytest.mark.parametrize("options", [{}, {"cpu_binds": True}, {"by_model": True}], ids=str)
def test_a_known_best_lies_between_the_bound_and_the_plan(options, tmp_path):
    objects, best = cut_fleets.cut(1, 200, 5, **options)
    found = checked(objects, "--prices", cut_fleets.prices(tmp_path / "prices.csv"))
    assert 0.98 * best <= found["lowerBound"] <= best <= found["planned"] <= 1.03 * best
    assert not found["unplaced"]


def test_running_pods_are_packed_tighter_than_a_greedy_search_packs_them():
    objects, _ = cut_fleets.scattered(0, 50, 40)
    found = checked(objects)
    assert found["lowerBound"] == 40 * 8 <= found["planned"] < found["greedy"] < found["now"]
    assert found["unsteered"] > found["planned"]
    assert len(found["moves"]) < 0.6 * len(found["report"]["pods"])
    assert plan(objects=objects) == found["report"]

    capped = checked(objects, "--max-moves", 30)
    assert len(capped["moves"]) <= 30 and found["planned"] < capped["planned"] < found["now"]


def test_purchases_are_optimised_even_if_no_pod_may_move(tmp_path):
    objects, best = cut_fleets.cut(1, 200, 5, by_model=True)
    for n in range(2):
        objects += cut_fleets.machine(f"busy-{n}", "l1")
        objects.append(bind(replica("a", n, "plain", memory="1Gi", cpu="3"), f"busy-{n}"))
    prices = cut_fleets.prices(tmp_path / "prices.csv")
    found = checked(objects, "--prices", prices, "--max-moves", 0)
    assert (found["moves"], found["planned"]) == ([], best + 3)


def test_a_fleet_in_which_every_node_has_a_pod_that_must_stay():
    objects, _ = cut_fleets.scattered(0, 5, 4)
    for n in range(90):
        objects += machine(f"m{n}", "small")
        objects.append(bind(replica("job", n, "job", memory=f"{1000 + 50 * n}Mi"), f"m{n}"))
    found = checked(objects)
    assert found["planned"] < found["now"] and not any(n.startswith("m") for n in found["remove"])


def test_the_example_fleet_saves_step_by_step(tmp_path):
    flags = "--usage", fleets.EXAMPLE / "peaks.json", "--no-waiting", "--prices", PRICES
    flags += ("--no-further",)
    report = plan(*fleets.DUMPS, *flags)
    checker.check_plan(fleets.example(), report)
    found, cost = report["plan"], report["plan"]["hourlyCost"]
    assert [each["step"] for each in found["steps"]] == ["idle", "pack", "share"]
    assert all(each["hourlySaving"] > 0 for each in found["steps"])
    assert found["steps"][-1]["hourly"] == cost["planned"] <= 1.02 * cost["lowerBound"]
    for when in ("now", "planned"):
        teams = sum(each[when] for each in found["byTeam"]["teams"]) + found["byTeam"]["idle"][when]
        pools = sum(each[when]["hourly"] for each in found["byPool"])
        assert (teams, pools) == pytest.approx((cost[when],) * 2, abs=1e-4)


def test_of_equal_plans_the_one_with_fewest_moves_wins():
    pods = [bind(replica("a", n, "plain", memory="2Gi"), "n1") for n in range(3)]
    pods.append(bind(replica("b", 0, "plain", memory="8Gi"), "n0"))
    found = checked([*machine("n0", "small"), *machine("n1", "small"), *pods])
    assert (found["remove"], [each["pod"] for each in found["moves"]]) == (["n0"], ["default/b-0"])
    assert checked([*machine("n0", "small"), pods[-1]])["moves"] == []


@pytest.mark.parametrize("trait", ["bare", "marked", "job", "local"])
def test_a_pod_that_must_stay_keeps_its_node(trait, priced):
    pod = bind(replica("a", 0, trait, memory="2Gi"), "n0")
    objects = [*machine("n0", "large"), *machine("n1", "small"), pod]
    found = checked(objects, *priced(small=1, large=4))
    assert (found["remove"], found["lowerBound"], len(found["left"])) == (["n1"], 4, 1)
    objects[-1] = bind(replica("a", 0, "plain", memory="2Gi"), "n0")
    assert checked(objects, *priced(small=1, large=4))["remove"] == ["n0"]


def test_purchases_count_daemons_cpu_and_caps(priced):
    daemon = bind(fleets.owned(replica("d", 0, "plain", gpu=None, cpu="3"), "DaemonSet"), "n0")
    objects = [*machine("n0", "small"), *machine("n1", "large"), daemon]
    objects += waiting(4, memory="1Gi", cpu="4")
    assert added(checked(objects, *priced(small=1, large=9))) == ["small"] * 3
    capped = checked(objects, *priced(small="1,3", large=9))
    assert (capped["remove"], capped["add"], capped["lowerBound"]) == (["n0"], [], 9)


def test_a_pod_that_no_type_holds_is_named_and_the_rest_is_planned():
    objects = [*machine("n0", "small"), *waiting(2), *waiting(1, app="huge", memory="99Gi")]
    found = checked(objects)
    assert (found["unplaced"], found["planned"]) == (["default/huge-0"], 2)
    assert "no type of node holds it" in found["report"]["pods"][0]["reason"]
    assert not found["cannotSuffice"]
    assert checked(objects, "--no-buy")["cannotSuffice"]
    assert added(plan("--type", "8xh200", objects=objects)["plan"]) == ["8xH200"]


def test_a_preset_that_has_a_price_is_on_offer(priced):
    flags = priced(small=1, **{"4xt4": 2})
    found = plan(*flags, objects=[*machine("n0", "small"), *waiting(5)])["plan"]
    assert (added(found), found["add"][0]["like"], found["remove"]) == (["4xT4"], None, [])


def gang(number, **marks):
    pods = waiting(number)
    for pod in pods:
        pod["metadata"]["labels"]["gpuctl.io/group"] = "g"
        pod["metadata"]["annotations"] |= {"gpuctl.io/group-min": str(number), **marks}
    return pods


def test_a_group_is_planned_whole_and_within_its_domain(priced):
    nodes = [*machine("n0", "medium"), *machine("n1", "medium", "b")]
    found = checked([*nodes, *gang(5)], *priced(medium="2,2"))
    assert {pod["code"] for pod in found["report"]["pods"]} == {"group"}

    found = checked([*nodes, *gang(4, **{"gpuctl.io/group-within": ZONE})])
    assert (found["planned"], len(found["remove"])) == (4, 1)
    assert len({node["zone"] for node in found["report"]["nodes"]}) == 1
    assert set(states(found["report"]).values()) == {"placed"}


def three_zones():
    nodes = [each for n in range(3) for each in machine(f"n{n}", "large", "abc"[n])]
    return nodes + [bind(replica("a", n, "plain"), f"n{n // 4}", n % 4) for n in range(12)]


@pytest.mark.parametrize(("key", "nodes", "bound"), [(ZONE, 5, 20), ("node", 4, 12)])
def test_the_cheapest_fleet_that_survives_a_loss(key, nodes, bound):
    found = checked(three_zones(), "--survive", key)
    assert (found["planned"], found["lowerBound"]) == (4 * nodes, bound)
    assert (found["moves"], found["survive"]["unsaved"]) == ([], [])
    zones = [node["zone"] for node in found["report"]["nodes"]]
    assert key != ZONE or max(map(zones.count, "abc")) == 2


def test_nodes_that_are_bought_against_one_loss_are_lost_in_another():
    nodes = [each for n in range(3) for each in machine(f"n{n}", "medium", "abc"[n])]
    pods = [bind(replica("a", n, "spread"), f"n{n // 2}", n % 2) for n in range(6)]
    found = checked([*nodes, *pods], "--survive", "zone", "--max-moves", 0)
    assert (found["survive"]["unsaved"], found["planned"]) == ([], 12)


def test_a_pod_that_is_tied_to_a_zones_volume_cannot_be_saved():
    pod = bind(replica("v", 0, "volume"), "n3")
    objects = [*three_zones(), *machine("n3", "small", "b"), pod, *fleets.volume("v", "b")]
    (lost,) = checked(objects, "--survive", "zone")["survive"]["unsaved"]
    assert (lost["pod"], lost["value"], "volume" in lost["reason"]) == ("default/v-0", "b", True)
    wrong = run("plan", "-", "--survive", "rack", stdin=as_stdin(objects))
    assert (wrong.exit_code, "none has the label rack" in wrong.stderr) == (2, True)


def test_spare_room_is_kept_empty():
    found = checked(three_zones(), "--spare", 20)
    assert (found["planned"], found["report"]["summary"]["emptyGpus"], found["moves"]) == (
        16,
        4,
        [],
    )


@pytest.mark.parametrize(
    "pod",
    [
        specs.pod("p", specs.container("a", memory="9Gi"), specs.container("b", memory="9Gi")),
        specs.pod("p", gpu=2, memory="12Gi"),
        specs.pod("p", compute=30),
        specs.pod("p", annotations={"gpuctl.io/mig": "3g.40gb"}),
    ],
    ids=["containers", "cards", "compute", "slices"],
)
def test_every_form_of_request_is_planned(pod):
    pods = [pod | {"metadata": pod["metadata"] | {"name": f"p{n}"}} for n in range(12)]
    found = plan("--type", "4xt4", "--type", "2xa100-mig", objects=pods)["plan"]
    cost = found["hourlyCost"]
    assert not found["unplaced"] and 0 < cost["lowerBound"] <= cost["planned"] <= 24


def test_other_commands_do_not_load_the_solver():
    script = (
        "import sys; from tests.running import run, EXAMPLE; run('simulate', EXAMPLE, '--repack');"
        "run('--help'); run('plan', '--help'); assert 'highspy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize("gpu", [1, None])
def test_a_pod_on_a_node_that_is_missing_or_unreadable_is_left_alone(gpu):
    pods = [bind(replica("a", n, "plain", gpu=gpu), name) for n, name in enumerate(("odd", "gone"))]
    odd = specs.node("odd", [], cpu="many")
    odd["metadata"]["uid"] = "stored"
    objects = [*machine("n0", "small"), *machine("n1", "small"), odd, *pods, *waiting(1)]
    found = plan(objects=objects)["plan"]
    assert (found["moves"], len(found["remove"]), found["unplaced"]) == ([], 1, [])


@pytest.mark.parametrize(
    ("seed", "allow"), [*enumerate(["", "", "", "model", "arch,stateful", "spot", "spread", ""])]
)
def test_a_plan_for_a_mixed_fleet_takes_only_the_risks_that_are_allowed(seed, allow, tmp_path):
    objects = fleets.generated(seed, 12, 10, mixed=True)
    flags = "--prices", fleets.mixed_prices(tmp_path / "prices.csv"), "--allow", allow
    if seed % 2:
        names = (each["metadata"]["name"] for each in objects if each["kind"] == "Pod")
        rows = (f"{name},900,{n % 4 * 20}\n" for n, name in enumerate(names))
        (tmp_path / "use.csv").write_text("pod,peak_mib,gpu_util\n" + "".join(rows))
        flags += "--usage", tmp_path / "use.csv"
    found = checked(objects, *flags, "--no-further", "--effort", 0.1)
    assert found["moves"] and found["planned"] < found["now"]


@pytest.mark.parametrize(("risk", "objects"), fleets.one_risky_move())
def test_each_rule_keeps_a_pod_in_place_and_the_checker_knows_it(risk, objects, tmp_path):
    flags = "--prices", fleets.mixed_prices(tmp_path / "prices.csv"), "--no-buy"
    safe, allowed = checked(objects, *flags), checked(objects, *flags, "--allow", risk)
    assert (safe["remove"], allowed["remove"]) == ([], ["n0"])
    assert safe["further"] == [{"allow": risk, "hourlySaving": 1, "pods": 1}]
    allowed["assumptions"]["allow"].clear()
    with pytest.raises(AssertionError, match="default/a-0"):
        checker.check_plan(objects, allowed["report"])


def test_a_fleet_in_which_hardly_two_pods_are_alike():
    objects = stress_fleets.varied(0, 15)
    found = checked(objects, "--no-further", "--effort", 0.2)
    assert found["planned"] < found["now"]
