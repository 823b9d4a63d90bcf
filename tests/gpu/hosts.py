"""The host under test: this machine, or stand-ins for its driver, CUDA and nvidia-smi."""

import contextlib
import csv
import functools
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from gpuctl.agent.doctor.host import read_kernel
from gpuctl.agent.gpu.base import DriverError
from gpuctl.config.driver import DriverSettings
from gpuctl.core.model.inventory import MigSlice
from tests.agent.rigs import NvmlRig, cgroup_tree
from tests.gpu import doubles
from tests.running import ROOT

HERE = Path(__file__).parent
COLUMNS = [
    *("index", "uuid", "name", "memory.total", "memory.reserved", "driver_version"),
    *("mig.mode.current", "mig.mode.pending", "compute_mode"),
]


class Host:
    """This machine."""

    def __init__(self):
        self.environment = os.environ | {"PYTHONPATH": str(ROOT)}
        self.cgroup_root = Path("/sys/fs/cgroup")
        self.may_make_cgroups = os.access(self.cgroup_root, os.W_OK) and not os.geteuid()
        self.has_host_pids = read_kernel(Path("/")).sees_host_pids
        self.limit_library, self.contest_s = doubles.REAL_LIMIT_LIBRARY, 60
        self.sample_s = DriverSettings().sample_seconds

    def why_no_gpu(self):
        if not shutil.which("nvidia-smi"):
            return "there is no nvidia-smi"
        said = self.run("nvidia-smi", "-L")
        return "" if "UUID" in said.stdout else f"nvidia-smi says: {said.stdout}{said.stderr}"

    def run(self, *command):
        return subprocess.run(command, env=self.environment, capture_output=True, text=True)

    def smi(self, *arguments):
        done = self.run("nvidia-smi", *arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def smi_cards(self):
        """nvidia-smi's rows, by UUID. What it does not know is None."""
        text = self.smi(f"--query-gpu={','.join(COLUMNS)}", "--format=csv,noheader,nounits")
        rows = csv.DictReader(text.splitlines(), COLUMNS, skipinitialspace=True)
        return {
            row["uuid"]: {k: None if v.startswith("[") or v == "N/A" else v for k, v in row.items()}
            for row in rows
            if "DGX Display" not in row["name"]
        }

    def _start(self, script, environment, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(
            [sys.executable, HERE / script], env=environment, **pipes, **options
        )

    @contextlib.contextmanager
    def driver(self):
        with self._start("nvml_process.py", self.environment) as process:
            yield RemoteDriver(process)

    @contextlib.contextmanager
    def cuda(self, uuid, cgroup=None, variables=None):
        environment = self.environment | {"CUDA_VISIBLE_DEVICES": uuid} | (variables or {})
        with self._start("cuda_process.py", environment, text=True) as process:
            if cgroup:
                (cgroup / "cgroup.procs").write_text(str(process.pid))
            cuda = CudaProcess(process)
            cuda.ask("start")
            yield cuda

    @contextlib.contextmanager
    def scratch_cgroup(self, parent=None, passed_down=False):
        """Under the root, or in a scratch `parent`, which may pass the driver's controller down."""
        if passed_down:
            offered = (self.cgroup_root / "cgroup.controllers").read_text().split()
            self._enable(parent, "dmem" if "dmem" in offered else "misc")
        cgroup = Path(tempfile.mkdtemp(prefix="gpuctl-test-", dir=parent or self.cgroup_root))
        try:
            yield cgroup
        finally:
            self._remove(cgroup)

    def _enable(self, cgroup, controller):
        (cgroup / "cgroup.subtree_control").write_text(f"+{controller}")

    def _remove(self, cgroup):
        cgroup.rmdir()


class RemoteDriver:
    """Has the methods of `Driver` that change no card."""

    def __init__(self, process):
        self.pid, self._process = process.pid, process

    def __getattr__(self, name):
        return functools.partial(self._call, name)

    def _call(self, name, *arguments):
        pickle.dump((name, arguments), self._process.stdin)
        self._process.stdin.flush()
        if isinstance(answer := pickle.load(self._process.stdout), DriverError):
            raise answer
        return answer


class CudaProcess:
    def __init__(self, process):
        self.pid, self._process = process.pid, process

    def ask(self, command):
        print(command, file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline().strip()):
            pytest.fail(
                f"the CUDA process ended on `{command}`; its error is in the captured stderr"
            )
        return answer


class StandIn(Host):
    """Three whole A100s and one in MIG mode, under driver 615. It proves only the tests' logic."""

    def __init__(self, directory):
        super().__init__()
        (machine := directory / "machine.yaml").write_text(MACHINE)
        rig = NvmlRig(directory, str(machine))
        rig.offer_limits()
        driver, sliced = rig.driver(), rig.uuids[3]
        driver.cards()
        driver.create_compute_instance(sliced, driver.create_instance(sliced, SLICE))
        _write_smi(directory, rig, driver.instances(sliced)[0].compute[0].uuid)
        driver.close(0)
        self.limit_library, self.contest_s = str(doubles.limit_library()), 0.5
        self.sample_s = 0.05
        self.environment |= {
            "PATH": f"{directory}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": str(doubles.cuda_library().parent),
            "NVML_DOUBLE_STATE": str(rig.state),
            "NVML_DOUBLE_PROC": str(directory / "proc"),
            "NVML_DOUBLE_DEVICE": str(directory / "proc/1/root/dev/nvidia0"),
        }
        self.cgroup_root = cgroup_tree(directory)
        self.may_make_cgroups = self.has_host_pids = True

    def _enable(self, cgroup, controller):
        (cgroup / "cgroup.subtree_control").write_text(controller)

    def _remove(self, cgroup):
        shutil.rmtree(cgroup)


SLICE = MigSlice("3g.40gb", 4, 4)
TOPOLOGY = """\
\t\x1b[4mGPU0\tGPU1\tGPU2\tGPU3\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m
GPU0\t X \tNV12\tSYS\tSYS\t0-31\t0\t\tN/A
GPU1\tNV12\t X \tSYS\tSYS\t0-31\t0\t\tN/A
GPU2\tSYS\tSYS\t X \tPXB\t32-63\t1\t\tN/A
GPU3\tSYS\tSYS\tPXB\t X \t32-63\t1\t\tN/A
"""
MACHINE = f"model: A100 80GB\ncards: [{{count: 3}}, {{mig: true}}]\n{TOPOLOGY}"


def _write_smi(directory, rig, slice_uuid):
    rows, names = "", ""
    for card in rig.machine.cards:
        mode = "Enabled" if card.mig else "Disabled"
        rows += f"{card.index}, {card.uuid}, {card.model}, 81920, 820, 615.71.09, "
        rows += f"{mode}, {mode}, Default\n"
        names += f"GPU {card.index}: {card.model} (UUID: {card.uuid})\n"
    names += f"  MIG {SLICE.profile}     Device  0: (UUID: {slice_uuid})\n"
    for first_argument, text in {"--query-gpu": rows, "-L": names, "topo": TOPOLOGY}.items():
        (directory / f"smi{first_argument}").write_text(text)
    (script := directory / "nvidia-smi").write_text(f'#!/bin/sh\ncat "{directory}/smi${{1%%=*}}"\n')
    script.chmod(0o755)
