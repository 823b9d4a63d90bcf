import ssl
import subprocess

import pytest

from tests.testbed.processes import free_port
from tests.testbed.waiting import eventually


@pytest.fixture(scope="module")
def cluster(new_cluster):
    made = new_cluster()
    made.install_crds()
    return made


def test_supplied_files_are_reloaded_and_a_mismatched_pair_is_not(cluster, tmp_path):
    """https://github.com/Project-HAMi/HAMi/issues/1572"""
    for name, days in (("first", 1), ("second", 30)):
        (folder := tmp_path / name).mkdir()
        command = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -days {days}"
        subprocess.run(
            [*command.split(), "-keyout", folder / "key", "-out", folder / "crt"],
            check=True,
            capture_output=True,
        )
    (mixed := tmp_path / "mixed").mkdir()
    (mixed / "crt").symlink_to(tmp_path / "second/crt")
    (mixed / "key").symlink_to(tmp_path / "first/key")

    def swap(name):  # as the kubelet updates a Secret's volume
        (tmp_path / "next").symlink_to(name)
        (tmp_path / "next").replace(tmp_path / "data")

    def serves(name):
        return (
            ssl.get_server_certificate(("127.0.0.1", port)) == (tmp_path / name / "crt").read_text()
        )

    swap("first")
    port = free_port()
    files = ("--tls-cert-file", tmp_path / "data/crt", "--tls-key-file", tmp_path / "data/key")
    serve = cluster.serve(*files, "--webhook-listen", f"127.0.0.1:{port}", "--usage-listen", "")
    expiry = serve.metric("gpuctl_certificate_expiry_timestamp_seconds")
    swap("mixed")
    eventually(lambda: "not the certificate's" in serve.log)
    assert serves("first")
    swap("second")
    eventually(lambda: serves("second"))
    assert serve.metric("gpuctl_certificate_expiry_timestamp_seconds") > expiry + 28 * 86400
