"""A plan over a period, read from a real Prometheus or from dumps, against plain sums."""

import http.server
import json
import threading
from datetime import UTC, datetime

import pytest

from tests import histories
from tests.histories import DAY, END_S, HOUR, UNTIL
from tests.running import as_stdin, plan, run
from tests.testbed import prometheus

GAP = END_S - 3.4 * DAY, END_S - 3.15 * DAY
THEIRS = histories.generated(0, 8, gaps=(GAP,), scrape_s=240)
OWN = histories.generated(1, 2, served=True)


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """With a limit on samples that a week's query passes, and a second cluster's series."""
    other = histories.generated(2, 1)
    for node in other.nodes:
        node.name += "-other"
    with prometheus.running(tmp_path_factory.mktemp("p"), "--query.max-samples=30000") as url:
        for name, history in (('eu "1"', THEIRS), ("us", other)):
            series = (*history.kube_state_metrics(), *history.nvidias_exporter())
            prometheus.write(url, ((labels | {"cluster": name}, *rest) for labels, *rest in series))
        yield url


@pytest.fixture(scope="module")
def prices(tmp_path_factory):
    path = tmp_path_factory.mktemp("prices") / "prices.csv"
    return "--prices", histories.prices(path, "g4dn.12xlarge,reserved,$2.40,")


@pytest.fixture(scope="module")
def month(theirs, prices):
    flags = "--prometheus", theirs, "--until", UNTIL, "--no-further", *prices
    return plan(*flags, objects=THEIRS.objects_at(END_S))["plan"]


def least_cost(history):
    """Each model's pods on as few nodes as hold them, minute by minute."""
    total = 0
    for time_s in range(int(history.start_s), int(history.end_s), 60):
        if not any(start_s <= time_s < end_s for start_s, end_s in history.gaps):
            types = [p.node.type for p in history.pods if p.start_s <= time_s < p.end_s]
            total += sum(-(-types.count(t) // 4) * histories.TYPES[t][3] for t in set(types)) / 60
    return total


def test_a_periods_cost_and_what_it_could_have_been(month):
    period = month["period"]
    assert period["cost"] == pytest.approx(THEIRS.cost(), rel=0.01)
    assert period["possibleCost"] == pytest.approx(least_cost(THEIRS), rel=0.01)
    held = sum(map(THEIRS.hours, THEIRS.pods)) / period["hours"]
    assert period["cardsHeld"] == {"trough": 3, "mean": pytest.approx(held, rel=0.01), "peak": 16}


def test_it_says_how_much_history_there_was(month):
    hours = [month["period"][key] for key in ("askedHours", "hours", "gapHours")]
    assert hours == pytest.approx([720, 8 * 24 - 6, 6], abs=0.25)


def test_a_node_is_worth_reserving_if_it_is_needed_for_enough_of_the_time(month):
    entry = next(each for each in month["period"]["reserve"] if each["type"] == "g4dn.12xlarge")
    assert (entry["alwaysNeeded"], entry["peak"], entry["worthReserving"]) == (1, 3, 1)
    assert entry["monthlySaving"] == pytest.approx(730 * (4 - 2.4))


def test_use_is_read_with_its_period_and_its_compute(month):
    (size,) = (*month["resize"], *month["heldBack"])
    assert (size["peakMiB"], size["busyPercent"]) == (2000, 10)
    assert size["days"] == pytest.approx(7.75, abs=0.1)


def test_removing_nodes_that_the_peak_needed_is_a_risk(month):
    assert any("period's peak held 12" in risk for a in month["actions"] for risk in a["risks"])


def test_gpuctls_own_series_do_as_well_and_two_days_give_no_size(prices, tmp_path):
    with prometheus.running(tmp_path) as url:
        prometheus.write(url, OWN.gpuctls_own())
        flags = "--prometheus", url, "--since", "2d", "--until", UNTIL, "--no-further"
        by_cards = tmp_path / "prices.csv"
        by_cards.write_text("type,hourly\n4xT4,4\n4xL4,5\n")
        found = plan(*flags, "--prices", by_cards, objects=OWN.objects_at(END_S))["plan"]
        arguments = "plan", "-", *flags, "--prices", by_cards, "-o"
        for form in ("table", "html"):
            text = run(*arguments, form, stdin=as_stdin(OWN.objects_at(END_S))).stdout
            assert f"cost {found['period']['cost']:,.0f} and could have cost" in text
    assert found["period"]["cost"] == pytest.approx(OWN.cost(), rel=0.01)
    assert found["period"]["possibleCost"] == pytest.approx(least_cost(OWN), rel=0.01)
    assert [each["code"] for each in found["heldBack"]] == ["too-little-data"]


@pytest.mark.parametrize(
    ("until", "name", "said"),
    [("2020-01-01T00:00:00Z", "t4-0-0", "has neither"), (UNTIL, "stranger", "knows none of")],
)
def test_a_prometheus_without_this_cluster_is_refused(theirs, until, name, said):
    node = histories.Node(name, "g4dn.12xlarge", 0, END_S + 1)
    objects = histories.History(0, END_S, [node]).objects_at(END_S)
    result = run("plan", "-", "--prometheus", theirs, "--until", until, stdin=as_stdin(objects))
    assert (result.exit_code, said in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("status", "headers", "said"),
    [
        (401, {}, "put a token in GPUCTL_PROMETHEUS_TOKEN"),
        (302, {"Location": "/login"}, "redirects elsewhere"),
        (200, {}, "does not answer as Prometheus' API does"),
        (200, {"Content-Length": str(2**30)}, "past the limit of 256 MiB"),
    ],
)
def test_a_server_that_gives_no_answer_is_named_and_the_token_is_not(status, headers, said):
    tokens = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            tokens.append(self.headers["Authorization"])
            self.send_response_only(status)
            for pair in headers.items():
                self.send_header(*pair)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        result = run(
            *("plan", "-", "--prometheus", f"http://127.0.0.1:{server.server_port}"),
            stdin=as_stdin(THEIRS.objects_at(END_S)),
            env={"GPUCTL_PROMETHEUS_TOKEN": "secret"},
        )
        server.shutdown()
    assert (result.exit_code, tokens) == (1, ["Bearer secret"])
    assert said in result.stderr and "secret" not in result.stderr


def saved(history, folder, times_s):
    for time_s in times_s:
        name = datetime.fromtimestamp(time_s, UTC).strftime("%Y-%m-%dT%H-%M.json")
        (folder / name).write_text(as_stdin(history.objects_at(time_s)))


def test_a_folder_of_dumps_is_a_history_and_its_gap_is_left_out(prices, tmp_path):
    history = histories.generated(0, 2, gaps=((END_S - 20 * HOUR, END_S - 14 * HOUR),))
    ((start_s, end_s),) = history.gaps
    times_s = range(history.start_s, END_S, HOUR // 4)
    saved(history, tmp_path, (each for each in times_s if not start_s <= each < end_s))
    period = plan("--history", tmp_path, "--no-further", *prices)["plan"]["period"]
    assert (period["hours"], period["gapHours"]) == (42, 6)
    assert period["cost"] == pytest.approx(history.cost(), rel=0.01)
    assert period["possibleCost"] == pytest.approx(least_cost(history), rel=0.02)


def test_a_commitment_is_paid_for_at_the_trough_too(tmp_path):
    history, folder = histories.generated(0, 1), tmp_path / "dumps"
    folder.mkdir()
    saved(history, folder, (END_S - 2 * HOUR, END_S - HOUR))
    path = histories.prices(tmp_path / "prices.csv", "g4dn.12xlarge,reserved,$2.40,3")
    period = plan("--history", folder, "--prices", path)["plan"]["period"]
    assert (period["cost"], period["possibleCost"]) == (2 * (3 * 2.4 + 4), pytest.approx(6 * 2.4))


def test_one_dump_is_no_history(tmp_path):
    (tmp_path / "2027-01-01.json").write_text(json.dumps(THEIRS.objects_at(END_S)))
    result = run("plan", "--history", tmp_path)
    assert (result.exit_code, "a history needs two" in result.stderr) == (2, True)
