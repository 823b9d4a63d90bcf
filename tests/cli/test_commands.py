import json
import subprocess
import sys

import pytest
import yaml

from tests.running import EXAMPLE, ROOT, run
from tests.testbed import specs
from tests.testbed.processes import free_port


@pytest.mark.parametrize("arguments", [["--help"], ["simulate", EXAMPLE]])
def test_offline_commands_load_no_client_grpc_or_nvml(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "gpuctl", *arguments]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imported.splitlines()}
    assert "click" in modules and modules.isdisjoint({"kubernetes", "aiohttp", "grpc", "pynvml"})


def test_flags_outrank_variables_which_outrank_the_file(tmp_path):
    (file := tmp_path / "settings.yaml").write_text(
        "holdSeconds: 1\ngraceSeconds: 2\nslotsPerCard: 3\n"
    )
    env = {"GPUCTL_HOLD_SECONDS": "4", "GPUCTL_GRACE_SECONDS": "50"}
    run("dump-config", "--config", file, "--hold-seconds", 6, "--output", tmp_path / "out", env=env)
    dumped = (tmp_path / "out").read_text()
    assert (
        yaml.safe_load(dumped).items()
        >= {"holdSeconds": 6, "graceSeconds": 50, "slotsPerCard": 3}.items()
    )
    assert run("dump-config", "--config", tmp_path / "out").stdout == dumped
    assert (
        json.loads(run("dump-config", "--schema").stdout)["properties"].keys()
        == yaml.safe_load(dumped).keys()
    )


@pytest.mark.parametrize(
    "line", ["holdSecond: 1", "holdSeconds: soon", "slotsPerCard: 70000", "policy: a\npolicy: b"]
)
def test_a_bad_setting_exits_2_and_is_named(line, tmp_path):
    """https://github.com/Project-HAMi/HAMi/issues/2187"""
    (file := tmp_path / "settings.yaml").write_text(line)
    result = run("agent", "--config", file)
    assert result.exit_code == 2
    assert str(file) in result.stderr and line.partition(":")[0] in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_settings_file_is_read_as_editors_save_it(encoding, tmp_path):
    text = "# Réglages\r\n---\r\nstateDir: /run/café\r\nholdSeconds: 3\r\n"
    (file := tmp_path / "settings.yaml").write_bytes(text.encode(encoding))
    dumped = yaml.safe_load(run("dump-config", "--config", file).stdout)
    assert (dumped["stateDir"], dumped["holdSeconds"]) == ("/run/café", 3)


@pytest.mark.parametrize(
    "command",
    ["status", "audit", "explain p", "cordon n", "drain n", "node adopt n", "node release n"],
)
def test_without_a_cluster_a_command_says_so_in_one_line(command, tmp_path):
    config = specs.kubeconfig(f"https://127.0.0.1:{free_port()}")
    (tmp_path / "unreachable").write_text(json.dumps(config))
    for flags in ((), ("--kubeconfig", tmp_path / "unreachable")):
        result = run(*command.split(), *flags)
        assert (result.exit_code in (1, 2), result.stdout, result.stderr.count("\n")) == (
            True,
            "",
            1,
        )


def test_the_extender_listens_on_loopback_only():
    done = subprocess.run(
        [sys.executable, "-m", "gpuctl", "serve", "--listen", "0.0.0.0:1"],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "use 127.0.0.1:1" in done.stderr) == (2, True)


def test_a_wheel_works_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(
        [*pip, "install", "--no-deps", "--no-build-isolation", "--target", tmp_path, ROOT],
        check=True,
    )
    script = "import gpuctl.cli.main as m, sys; print(m.__file__, file=sys.stderr); m.main()"
    command = [sys.executable, "-c", script, "simulate", EXAMPLE, "-o", "html"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stderr.startswith(str(tmp_path)) and "<h1>" in done.stdout
