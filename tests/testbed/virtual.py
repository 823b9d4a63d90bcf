"""A cluster whose one node is a virtual machine: cgroup v2, systemd and containerd 2.

The processor is emulated, so it needs no KVM. The node joins the cluster's private network by a tap
device, and the control plane stays outside it. Images must be imported before `boot`.
"""

import shutil
import subprocess

import yaml

from gpuctl.kube import paths
from tests.testbed import guest, hosts, installed, specs, tools
from tests.testbed.admission import CONTROL_PLANE
from tests.testbed.cluster import Cluster
from tests.testbed.waiting import eventually

PATIENCE_S = 900
_ADDRESS, _PODS, _TAP = "192.0.2.11", "198.19.1.0/24", "node1"
_CONTAINERD = """version = 3
[plugins."io.containerd.cri.v1.images".pinned_images]
  sandbox = "localhost/pause:testbed"
[plugins."io.containerd.cri.v1.runtime"]
  disable_apparmor = true
[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  options = {SystemdCgroup = true}
[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.crun]
  runtime_type = "io.containerd.runc.v2"
  options = {SystemdCgroup = true, BinaryName = "/usr/bin/crun"}
[plugins."io.containerd.cri.v1.runtime".cni]
  bin_dirs = ["/opt/cni/bin"]
  conf_dir = "/etc/cni/net.d"
"""
_NETWORK = f"""{{"cniVersion": "1.0.0", "name": "pods", "plugins": [
  {{"type": "bridge", "isDefaultGateway": true,
   "ipam": {{"type": "host-local", "subnet": "{_PODS}"}}}}]}}
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "tlsCertFile": "/etc/kubernetes/node-1.crt",
    "tlsPrivateKeyFile": "/etc/kubernetes/node-1.key",
    "authentication": {"x509": {"clientCAFile": "/etc/kubernetes/ca.crt"}},
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "cgroupDriver": "systemd",
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "runtimeRequestTimeout": "10m",
    "evictionHard": {"memory.available": "50Mi"},
    "imageGCHighThresholdPercent": 100,
}
_START = f"""#!/bin/sh -e
for module in virtio_net overlay bridge veth; do modprobe $module; done
busybox ip link set eth0 up
busybox ip address add {_ADDRESS}/24 dev eth0
busybox ip route add default via {CONTROL_PLANE}
until ctr version; do sleep 1; done
for archive in /images/*; do ctr -n k8s.io images import --local $archive; done
"""
_UNIT = f"""[Unit]
Wants=containerd.service dbus.service
After=containerd.service dbus.service
[Service]
TimeoutStartSec=infinity
StandardOutput=journal+console
ExecStartPre=/usr/local/bin/prepare-node
ExecStart=/usr/local/bin/kubelet --config=/etc/kubernetes/kubelet.yaml \
--kubeconfig=/etc/kubernetes/kubeconfig --node-ip={_ADDRESS}
"""


class VirtualCluster(Cluster):
    def __init__(self):
        super().__init__(has_own_network=True)
        self._guest = guest.fetch()  # now, as the private network has no route out
        # `tools.fetch` leaves these out on a host that cannot run nodes itself.
        subprocess.run(["bash", tools.CLUSTER_SH, "install-runtime", tools.fetch()], check=True)

    def __enter__(self):
        super().__enter__()
        self._root = self.state / "root"
        shutil.copytree(self._guest / "root", self._root, symlinks=True)
        (self._root / "images").mkdir()
        shutil.copy(self.tools / "images.tar", self._root / "images")
        return self

    def import_archive(self, archive):
        number = len(list(self._root.glob("images/*")))
        shutil.copy(archive, self._root / f"images/{number}.tar")

    def boot(self):
        """Returns once the node is Ready, and `on_node` works."""
        self._configure()
        disk = self.state / "disk.img"
        subprocess.run(["mkfs.ext4", "-q", "-d", self._root, disk, "8G"], check=True)
        shutil.rmtree(self._root)
        self._start_qemu(disk)
        ip = [installed.busybox(self), "ip"]
        eventually(lambda: self._run([*ip, "link", "set", _TAP, "up"]))
        self._run([*ip, "route", "add", _ADDRESS, "dev", _TAP, "src", CONTROL_PLANE])
        self._run([*ip, "route", "add", _PODS, "via", _ADDRESS])
        shell = specs.container(gpu=None, securityContext={"privileged": True})
        spec = {"namespace": "kube-system", "schedulerName": "default-scheduler", "hostPID": True}
        eventually(lambda: self.create_pod(specs.pod("shell", shell, **spec)))
        self.await_running("shell", "kube-system")

    def await_running(self, name, namespace="default"):
        def is_running():
            return self.get(paths.pods(namespace, name))["status"]["phase"] == "Running"

        eventually(is_running, f"{name} to run", PATIENCE_S, every_s=2)

    def on_node(self, script):
        """What a shell script prints, in the node's own namespaces."""
        enter = ("nsenter", "-t", 1, "-m", "-u", "/usr/bin/sh", "-c", script)
        return self.kubectl("-n", "kube-system", "exec", "shell", "--", *enter).stdout

    def _configure(self):
        root, pki = self._root, self.state / "pki"
        self.sh("user", "node-1", "/O=system:nodes/CN=system:node:node-1", f"IP:{_ADDRESS}")
        kubeconfig = (self.state / "node-1.kubeconfig").read_text()
        kubeconfig = kubeconfig.replace(str(pki), "/etc/kubernetes")
        files = {
            "/etc/hostname": "node-1",
            "/etc/hosts": "127.0.0.1 localhost\n",
            "/etc/machine-id": "1" * 32,
            "/etc/resolv.conf": "",
            "/etc/containerd/config.toml": _CONTAINERD,
            "/etc/cni/net.d/10-pods.conflist": _NETWORK,
            "/etc/kubernetes/kubelet.yaml": yaml.safe_dump(_KUBELET),
            "/etc/kubernetes/kubeconfig": kubeconfig.replace("127.0.0.1", CONTROL_PLANE),
            "/etc/systemd/system/kubelet.service": _UNIT,
        }
        for name in ("ca.crt", "node-1.crt", "node-1.key"):
            files[f"/etc/kubernetes/{name}"] = (pki / name).read_text()
        for path, text in files.items():
            hosts.write(root, path, text)
        hosts.write(root, "/usr/local/bin/prepare-node", _START, 0o755)
        shutil.copy(self.tools / "bin/kubelet", root / "usr/local/bin")
        (plugins := root / "opt/cni/bin").mkdir(parents=True)
        for name in ("bridge", "host-local", "loopback"):
            shutil.copy(self.tools / "debian/usr/lib/cni" / name, plugins)

    def _start_qemu(self, disk):
        folder = self._guest
        kernel_flags = "console=ttyS0 quiet net.ifnames=0 mitigations=off rw"
        command = [
            *(folder / "host/usr/bin/qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem"),
            *("-L", folder / "host/usr/share/qemu", "-L", folder / "host/usr/share/seabios"),
            *("-nodefaults", "-display", "none", "-serial", "stdio", "-m", 2048, "-smp", 2),
            *("-kernel", folder / "vmlinuz", "-initrd", folder / "initrd"),
            *("-append", f"{kernel_flags} systemd.unit=kubelet.service"),
            *("-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"),
            *("-netdev", f"tap,id=net,ifname={_TAP},script=no,downscript=no"),
            *("-device", "virtio-net-pci,netdev=net,romfile=", "-device", "virtio-rng-pci"),
        ]
        self.start("node-1", command, env=guest.host_environment(folder))
