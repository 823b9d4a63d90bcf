"""Running the command line in this process."""

import json
from pathlib import Path

from click.testing import CliRunner

from gpuctl.cli.main import gpuctl

ROOT = Path(__file__).resolve().parent.parent
EXAMPLE = ROOT / "examples/pods.json"


def run(*arguments, stdin=None, **options):
    """An exception that would have been a traceback fails the test."""
    return CliRunner().invoke(
        gpuctl, list(map(str, arguments)), stdin, catch_exceptions=False, **options
    )


def as_stdin(objects):
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": list(objects)})


def simulate(*arguments, objects=None):
    files = () if objects is None else ("-",)
    result = run("simulate", *files, *arguments, "-o", "json", stdin=objects and as_stdin(objects))
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def states(report):
    return {pod["name"]: pod["state"] for pod in report["pods"]}


def cards(report):
    return [card for node in report["nodes"] for card in node["devices"]]


def plan(*arguments, objects=None):
    files = () if objects is None else ("-",)
    result = run("plan", *files, *arguments, "-o", "json", stdin=objects and as_stdin(objects))
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)
