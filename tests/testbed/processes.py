"""Programs that a test starts, and always ends."""

import contextlib
import os
import signal
import socket
import subprocess
from pathlib import Path

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from tests.testbed.waiting import eventually

_given_ports = set()


def free_port():
    """Never the same twice, since the program that got it may not be listening yet."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as held:
            if (port := held.getsockname()[1]) not in _given_ports:
                _given_ports.add(port)
                return port


class Process:
    """`start` may be called again after `kill` or `stop`; the log then goes on."""

    def __init__(self, command, env, log_file, *, port=None, on_node=False):
        self.command, self.env, self.log_file, self.port = command, env, log_file, port
        self._on_node = on_node
        self.start()

    def start(self):
        with self.log_file.open("ab") as log:
            self._popen = subprocess.Popen(
                [str(word) for word in self.command],
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return self

    @property
    def running(self):
        return self._popen.poll() is None

    @property
    def pid(self):
        """The program's own. On a node, that is the child of the `nsenter` that was started."""
        pid = self._popen.pid
        if not self._on_node:
            return pid

        def child():
            if not self.running:
                raise ProcessLookupError(pid)
            entered = Path(f"/proc/{pid}/comm").read_text().strip() == "nsenter"
            return entered and Path(f"/proc/{pid}/task/{pid}/children").read_text().split()

        return int(eventually(child, every_s=0.01)[0])

    def signal(self, number):
        if self.running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)
            if number in (signal.SIGCONT, signal.SIGKILL):  # nsenter stops when its child does
                self._popen.send_signal(signal.SIGCONT)

    def kill(self):
        self.signal(signal.SIGKILL)
        self._popen.wait()

    def stop(self):
        """SIGTERM. Returns the exit code."""
        self.signal(signal.SIGTERM)
        return self.wait()

    def wait(self):
        return self._popen.wait(120)

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def http(self, method, path, body=None):
        return urllib3.request(method, self.url + path, json=body, retries=False, timeout=60)

    def is_ready(self):
        if not self.running:
            raise RuntimeError(f"{self.command} has exited:\n{self.log[-3000:]}")
        with contextlib.suppress(urllib3.exceptions.HTTPError):
            return self.http("GET", "/readyz").status == 200
        return False

    def ready(self):
        eventually(self.is_ready, f"/readyz; see {self.log_file}")
        return self

    def samples(self):
        """Every metric, as Prometheus samples with `name`, `labels` and `value`."""
        families = text_string_to_metric_families(self.http("GET", "/metrics").data.decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum over the samples that have these labels."""
        matching = (s for s in self.samples() if labels.items() <= s.labels.items())
        return sum(s.value for s in matching if s.name == name)
