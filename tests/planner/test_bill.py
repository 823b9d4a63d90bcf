"""`gpuctl usage` against a real Prometheus, and against the test's own count."""

import csv
import json
from collections import Counter

import numpy as np
import pytest

from tests import histories
from tests.histories import DAY, END_S, HOUR, UNTIL, Node, Pod
from tests.running import as_stdin, plan, run
from tests.testbed import prometheus

GAP = END_S - 17.3 * HOUR, END_S - 14 * HOUR
FAILOVER_S, RESTART_S = END_S - 30 * HOUR, END_S - 5 * HOUR
QUEUES = {"shop": "prod", "research": "science", "brief": "science"}
ODD = '=<b>"x"'


def cluster(**options):
    history = histories.generated(3, 2, **options)
    for number, pod in enumerate(history.pods):
        pod.labels = {"cost_centre": ("a", ODD)[number % 2]} if number % 5 else {}
    return history


SERVED = cluster(served=True, gaps=(GAP,))
# Only the count of `serve` itself can see this pod.
SERVED.pods.append(Pod("brief", "b", "b-0", SERVED.nodes[3], 3, GAP[0] + HOUR, GAP[0] + 2 * HOUR))


def counters(history, replicas):
    """Each replica of `serve` is there for a time, and counts from 0 while it is active."""
    for name, there, (from_s, to_s) in replicas:
        for namespace, queue in QUEUES.items():
            pods = [pod for pod in history.pods if pod.namespace == namespace]

            def seconds(times_s, pods=pods, from_s=from_s, to_s=to_s):
                ends = [
                    (max(p.start_s, from_s), np.minimum(times_s, min(p.end_s, to_s))) for p in pods
                ]
                return sum((np.maximum(b - a, 0) for a, b in ends), 0 * times_s)

            labels = {"namespace": namespace, "queue": queue, "instance": name}
            yield history.series(
                "gpuctl_card_seconds_total", Node("", "", *there), seconds, **labels
            )


@pytest.fixture(scope="module")
def prices(tmp_path_factory):
    path = tmp_path_factory.mktemp("prices") / "prices.csv"
    return "--prices", histories.prices(path)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    before_s = SERVED.start_s - DAY
    replicas = [
        ("a", (before_s, FAILOVER_S), (before_s, FAILOVER_S)),
        ("b", (before_s, RESTART_S), (FAILOVER_S + 15, RESTART_S)),
        ("b", (RESTART_S + 120, END_S), (RESTART_S + 15, END_S)),
    ]
    with prometheus.running(tmp_path_factory.mktemp("p")) as url:
        for series in (
            SERVED.kube_state_metrics(),
            SERVED.gpuctls_own(),
            counters(SERVED, replicas),
        ):
            prometheus.write(url, series)
        yield url


def billed(url, *flags, form="json"):
    result = run(
        "usage", "--prometheus", url, "--since", "2d", "--until", UNTIL, *flags, "-o", form
    )
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout) if form == "json" else result.stdout


def figures(report, field):
    return {each["name"]: each[field] for each in report["teams"]}


def own_count(history, team_of, weight=lambda _: 1):
    found = Counter()
    for pod in history.pods:
        found[team_of(pod)] += history.hours(pod, scraped_only=False) * weight(pod)
    return pytest.approx(dict(found), rel=0.01)


def card_hourly(pod):
    cards, *_, hourly = histories.TYPES[pod.node.type]
    return hourly / cards


def test_card_hours_are_right_across_a_failover_a_restart_and_a_gap(served, prices):
    report = billed(served, *prices)
    assert figures(report, "bookedCardHours") == own_count(SERVED, lambda pod: pod.namespace)
    by_queue = billed(served, "--by", "queue", *prices)
    assert figures(by_queue, "bookedCardHours") == own_count(SERVED, lambda p: QUEUES[p.namespace])
    assert figures(by_queue, "cost") == own_count(
        SERVED, lambda p: QUEUES[p.namespace], card_hourly
    )


def test_it_agrees_with_plan_on_the_hours_that_were_scraped(served, prices):
    report = billed(served, *prices)
    flags = "--prometheus", served, "--since", "2d", "--until", UNTIL, "--no-further", *prices
    period = plan(*flags, objects=SERVED.objects_at(END_S))["plan"]["period"]
    assert report["total"]["cost"] - report["period"]["gapCost"] == pytest.approx(period["cost"])
    assert report["period"]["hours"] == period["hours"]


def test_a_count_that_a_replica_took_into_a_gap_is_made_up_from_the_samples(tmp_path):
    history = cluster(served=True, gaps=((END_S - 4 * HOUR, END_S - HOUR),))
    before_s, lost_s = history.start_s - DAY, END_S - 2 * HOUR
    replicas = [(n, span, span) for n, span in (("a", (before_s, lost_s)), ("b", (lost_s, END_S)))]
    with prometheus.running(tmp_path) as url:
        prometheus.write(url, [*history.gpuctls_own(), *counters(history, replicas)])
        report = billed(url)
    assert figures(report, "bookedCardHours") == own_count(history, lambda pod: pod.namespace)
    assert (report["priced"], report["total"]["cost"]) == (False, None)


THEIRS = cluster()


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """No gpuctl. One pod outstays its grace period, and one is on a node that is lost."""
    lost = Node("lost", "g4dn.12xlarge", THEIRS.start_s, END_S)
    outstaying = [
        Pod("late", "x", "stuck", THEIRS.nodes[3], 3, THEIRS.start_s, END_S),
        Pod("late", "x", "stranded", lost, 0, THEIRS.start_s, END_S),
    ]
    odd = histories.History(THEIRS.start_s, END_S, [lost], outstaying)
    since = Node("", "", THEIRS.start_s + 10 * HOUR, END_S)
    taint = {"node": "lost", "key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}
    stuck = {"namespace": "late", "pod": "stuck"}
    marks = [
        odd.series("kube_node_spec_taint", since, 1, **taint),
        odd.series("kube_pod_deletion_timestamp", since, since.start_s + 2 * HOUR, **stuck),
    ]
    with prometheus.running(tmp_path_factory.mktemp("p")) as url:
        prometheus.write(url, [*THEIRS.kube_state_metrics(), *THEIRS.nvidias_exporter()])
        prometheus.write(url, [*odd.kube_state_metrics(), *marks])
        yield url


def test_used_and_idle_and_who_counts_without_gpuctl(theirs, prices):
    report = billed(theirs, *prices)
    (late,) = (each for each in report["teams"] if each["name"] == "late")
    assert (late["bookedCardHours"], late["idleCardHours"]) == (pytest.approx(22, rel=0.01), 0)
    report["teams"].remove(late)
    for field, weight in (
        ("bookedCardHours", lambda _: 1),
        ("usedCardHours", lambda pod: pod.busy(0) / 100),
        ("idleCardHours", lambda pod: 0 if pod.busy(0) else 1),
        ("cost", card_hourly),
    ):
        assert figures(report, field) == own_count(THEIRS, lambda pod: pod.namespace, weight), field
    assert report["total"]["cost"] == pytest.approx(THEIRS.cost() + 48 * 4, rel=0.01)


def test_every_output_has_a_labels_teams_as_text_and_adds_up(theirs, prices):
    flags = "--by", "label:cost-centre", *prices
    report = billed(theirs, *flags)
    booked = figures(report, "bookedCardHours")
    booked[None] -= 22
    assert booked == own_count(THEIRS, lambda pod: pod.labels.get("cost_centre"))
    header, *rows = csv.reader(billed(theirs, *flags, form="csv").splitlines())
    assert sum(float(row[-1]) for row in rows) == pytest.approx(round(report["total"]["cost"], 2))
    assert (header[1], {row[0] for row in rows}) == (
        "booked_card_hours",
        {"a", f"'{ODD}", "(none)", "(not booked)"},
    )
    for form in ("table", "html"):
        text = billed(theirs, *flags, form=form)
        assert f"${report['total']['cost']:,.2f}." in text
    assert ODD not in text and "&lt;b&gt;" in text


@pytest.mark.parametrize(
    ("by", "said"),
    [
        ("queue", "has no gpuctl_card_seconds_total"),
        ('label:x"} or up{', "--metric-labels-allowlist"),
        ("owner", "write namespace, queue or label:KEY"),
    ],
)
def test_teams_that_prometheus_cannot_tell_apart_are_refused(theirs, by, said):
    result = run("usage", "--prometheus", theirs, "--until", UNTIL, "--by", by)
    assert (result.exit_code, said in result.stderr) == (2, True)


def test_a_dump_lends_its_labels_to_gpuctls_series(prices, tmp_path):
    history = histories.generated(0, 2, served=True)
    (dump := tmp_path / "nodes.json").write_text(as_stdin(history.objects_at(END_S - 15 * HOUR)))
    (by_cards := tmp_path / "cards.csv").write_text("type,hourly\n4xL4,$5\n")
    with prometheus.running(tmp_path) as url:
        prometheus.write(url, history.gpuctls_own())
        report = billed(url, *prices, "--prices", by_cards, "--from", dump)
    assert report["total"]["cost"] == pytest.approx(history.cost(), rel=0.01)
