"""Filter's latency and `serve`'s memory at 5,000 nodes: ``python -m benchmarks.latency``.

A real API server with 100,000 pods would starve a small machine, so canned lists stand in for it.
"""

import gc
import http.client
import json
import os
import re
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import numpy as np
from tabulate import tabulate

from benchmarks import synthetic
from tests.testbed import specs
from tests.testbed.processes import Process, free_port

NODES, CALLS, PAGE = 5000, 8000, 500


def canned_api():
    hosts = list(synthetic.nodes(NODES))
    lists = {"nodes": hosts[::2], "gpunodes": hosts[1::2], "pods": list(synthetic.bound(NODES))}
    lists = {name: [json.dumps(item) for item in items] for name, items in lists.items()}

    class Lists(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            query, items = parse_qs(url.query), lists.get(url.path.rpartition("/")[2], [])
            self.send_response(200)
            self.end_headers()
            if "watch" in query:
                time.sleep(60)
                return
            start = int(query.get("continue", [0])[0])
            more = str(start + PAGE) if start + PAGE < len(items) else ""
            metadata = json.dumps({"resourceVersion": "1", "continue": more})
            page = ",".join(items[start : start + PAGE])
            self.wfile.write(f'{{"metadata": {metadata}, "items": [{page}]}}'.encode())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Lists)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def measure(process):
    """Milliseconds of each call, as the caller sees them. Every tenth pod fits nowhere."""
    connection = http.client.HTTPConnection(process.url.removeprefix("http://"))
    names = json.dumps([f"n{number}" for number in range(NODES)])
    found = {True: [], False: []}
    for number, pod in enumerate(synthetic.waiting(CALLS)):
        if not (fits := number % 10 > 0):
            pod["spec"]["containers"] = [specs.container(gpu=8, memory=f"{560 + number % 7}Gi")]
        body = f'{{"Pod": {json.dumps(pod)}, "NodeNames": {names}}}'.encode()
        began = time.perf_counter()
        connection.request("POST", "/scheduler/filter", body)
        connection.getresponse().read()
        found[fits].append(1000 * (time.perf_counter() - began))
    return found


def main(folder):
    kubeconfig = folder / "kubeconfig"
    config = specs.kubeconfig(canned_api())
    kubeconfig.write_text(json.dumps(config))
    gc.disable()
    port = free_port()
    # The holds outlast the run, so the cluster fills as it would with binds.
    serve = [
        "gpuctl",
        "serve",
        f"--listen=127.0.0.1:{port}",
        f"--kubeconfig={kubeconfig}",
        "--hold-seconds=3600",
    ]
    rows = []
    for name, command in (
        ("null", ["benchmarks.null_extender", port, kubeconfig]),
        ("gpuctl", serve),
    ):
        process = Process(
            [sys.executable, "-m", *command], dict(os.environ), folder / f"{name}.log", port=port
        )
        try:
            found = measure(process.ready())
            peak_kib = re.search(
                r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()
            )[1]
        finally:
            process.kill()
        for fits, times_ms in found.items():
            label = f"{name}, {'a pod that fits' if fits else 'one that fits nowhere'}"
            rows.append([label, *np.percentile(times_ms, [50, 99, 100]), int(peak_kib) // 1024])
    print(
        tabulate(rows, ["Filter", "p50 ms", "p99 ms", "max ms", "Peak MiB"], "rst", floatfmt=".1f")
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
