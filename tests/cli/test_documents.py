"""The manual, the examples and the generated files say what is true."""

import re
import shlex

import docutils.core
import pytest
from click.shell_completion import get_completion_class

from gpuctl.cli.main import gpuctl
from gpuctl.hardware.presets import PRESETS
from tests.running import ROOT, run

PAGES = [ROOT / "README.rst", ROOT / "CHANGELOG.rst", *sorted(ROOT.glob("docs/*.rst"))]
TEXT = "\n".join(page.read_text() for page in PAGES)
METRIC = r"gpuctl_[a-z_]+"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_is_valid_and_its_links_lead_somewhere(page):
    docutils.core.publish_doctree(
        page.read_text(), settings_overrides={"halt_level": 2, "syntax_highlight": "none"}
    )
    targets = re.findall(r"<([^<>\s:]+)>`_|image:: (\S+)", page.read_text())
    assert [name for pair in targets if not (page.parent / (name := "".join(pair))).exists()] == []


@pytest.mark.parametrize("command", re.findall(r"^ +\$ gpuctl (.*)", TEXT, re.MULTILINE))
def test_a_documented_command_runs(command, monkeypatch):
    monkeypatch.chdir(ROOT)
    result = run(*shlex.split(command))
    assert (result.exit_code, bool(result.stdout)) == (0, True), result.stderr


@pytest.mark.parametrize("command", re.findall(r"^ +gpuctl ([^|\n]*)", TEXT, re.MULTILINE))
def test_a_command_that_needs_a_cluster_has_the_documented_flags(command):
    assert run(*shlex.split(command), "--help").exit_code == 0


@pytest.mark.parametrize(
    ("command", "shown"),
    re.findall(r"fleet\$ gpuctl (.*)\n((?:    .*\n|\n)+)", TEXT),
    ids=lambda text: text.split()[-1],
)
def test_an_answer_for_the_example_fleet_is_what_the_manual_shows(command, shown, monkeypatch):
    monkeypatch.chdir(ROOT / "examples/fleet")
    # The rest has ties between equal plans, which a newer solver may break another way.
    assert shown.splitlines()[0].strip() in run(*shlex.split(command)).stdout.splitlines()


def test_the_python_example_runs(monkeypatch):
    monkeypatch.chdir(ROOT)
    block = re.search(r"code:: python\n\n((?:    .*\n|\n)+)", TEXT)[1]
    names = {}
    exec(re.sub(r"(?m)^    ", "", block), names)
    assert names["ledger"].booking(names["request"].uid).grants[0].memory_mib == 4096


def test_the_presets_are_listed():
    assert [name for name in PRESETS if f"``{name}``" not in TEXT] == []


def test_the_manual_the_dashboard_and_the_alerts_name_real_metrics():
    source = "".join(path.read_text() for path in ROOT.glob("gpuctl/**/*.py"))
    counters = set(re.findall(rf'Counter\(\s*"({METRIC})"', source))
    real = {
        f"{name}_total" if name in counters else name
        for name in re.findall(f'"({METRIC})"', source)
    }
    assert set(re.findall(METRIC, (ROOT / "docs/metrics.rst").read_text())) == real
    for name in ("dashboard.json", "alerts.yaml"):
        used = re.findall(METRIC, (ROOT / "examples" / name).read_text())
        assert used and {each.removesuffix("_bucket") for each in used} <= real


@pytest.mark.parametrize(
    ("shell", "name"), [("bash", "gpuctl.bash"), ("zsh", "_gpuctl"), ("fish", "gpuctl.fish")]
)
def test_the_completions_are_current(shell, name):
    completion = get_completion_class(shell)(gpuctl, {}, "gpuctl", "_GPUCTL_COMPLETE")
    assert (ROOT / "completions" / name).read_text().strip() == completion.source().strip()
    assert [each.value for each in completion.get_completions(["simulate"], "--rep")] == [
        "--repack",
        "--replay",
    ]
