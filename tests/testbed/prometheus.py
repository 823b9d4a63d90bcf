"""A real Prometheus on loopback, filled with past samples through its remote-write receiver.

https://prometheus.io/docs/specs/prw/remote_write_spec/
"""

import contextlib
import sys

import numpy as np
import pytest
import urllib3

from tests.testbed import tools
from tests.testbed.processes import Process, free_port
from tests.testbed.waiting import eventually

STALE = np.frombuffer((0x7FF0000000000002).to_bytes(8, "little"), np.float64)[0]
"""What Prometheus stores at the first scrape that lacks a series."""
_BATCH_BYTES = 2**22
_SAMPLE = np.dtype([("head", "u1", 3), ("value", "<f8"), ("tag", "u1"), ("time_ms", "u1", 6)])


@contextlib.contextmanager
def running(folder, *flags):
    """Yields its URL. With one long block, series can be written one after the other."""
    if sys.platform != "linux":
        pytest.skip("conda-forge's Prometheus is fetched only on Linux")
    (config := folder / "prometheus.yml").write_text("{}")
    port = free_port()
    command = [
        *(tools.prometheus(), f"--config.file={config}", f"--storage.tsdb.path={folder}/data"),
        *(f"--web.listen-address=127.0.0.1:{port}", "--web.enable-remote-write-receiver"),
        *(f"--storage.tsdb.{each}-block-duration=200d" for each in ("min", "max")),
        *flags,
    ]
    process = Process(command, {}, folder / "prometheus.log", port=port)

    def is_ready():
        assert process.running, process.log
        with contextlib.suppress(urllib3.exceptions.HTTPError):
            return process.http("GET", "/-/ready").status == 200
        return False

    try:
        eventually(is_ready, "Prometheus")
        yield process.url
    finally:
        process.kill()


def write(url, series):
    """Each series is its labels, its times in seconds, and a value for each."""
    batch = bytearray()
    for labels, times_s, values in series:
        pairs = (_field(1, k.encode()) + _field(2, v.encode()) for k, v in sorted(labels.items()))
        named = b"".join(_field(1, pair) for pair in pairs)
        batch += _field(1, named + _samples(times_s, values))
        if len(batch) > _BATCH_BYTES:
            _send(url, batch)
            batch.clear()
    if batch:
        _send(url, batch)


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, content):
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _samples(times_s, values):
    """Every time from 1971 to 2109 takes six bytes, so all samples are of one size."""
    samples = np.zeros(len(times_s), _SAMPLE)
    samples["head"], samples["value"], samples["tag"] = (0x12, 16, 0x09), values, 0x10
    septets = (np.asarray(times_s) * 1000).astype(np.int64)[:, None] >> np.arange(0, 42, 7) & 127
    samples["time_ms"] = septets | [128, 128, 128, 128, 128, 0]
    return samples.tobytes()


def _send(url, message):
    """As one literal of Snappy's block format, which compresses nothing."""
    body = _varint(len(message)) + b"\xfc" + (len(message) - 1).to_bytes(4, "little") + message
    reply = urllib3.request("POST", f"{url}/api/v1/write", body=bytes(body), timeout=300)
    assert reply.status == 204, reply.data
