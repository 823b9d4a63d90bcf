"""Fetching QEMU, and a Debian system for it with systemd, containerd 2, runc and crun.

Every package is unpacked and none is installed, so the host stays as it is.
"""

import functools
import lzma
import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.testbed import tools

SUITE = "forky"  # the first with containerd 2
_PACKAGES = (
    "base-files base-passwd busybox-static coreutils dash dbus kmod mount systemd "
    "libc-bin liblzma5 containerd crun runc"  # kmod needs liblzma5, and does not say so
)
_BOOT_MODULES = ("virtio_pci", "virtio_blk", "ext4")
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_INIT = """#!/busybox sh
/busybox mount -t devtmpfs dev /dev
for module in /modules/*; do /busybox insmod $module; done
until /busybox mount -t ext4 /dev/vda /root; do /busybox sleep 1; done
exec /busybox switch_root /root /usr/lib/systemd/systemd
"""


def why_not():
    """The reason why the virtual node is not started, or None."""
    if not os.environ.get("TESTBED_VIRTUAL"):
        return "NOT RUN ON CGROUP V2: it takes minutes, so set TESTBED_VIRTUAL=1"
    missing = [name for name in ("apt-get", "mkfs.ext4", "unshare") if not shutil.which(name)]
    if missing or os.geteuid() or platform.machine() != "x86_64":
        return "the virtual node needs root, on Debian for x86-64 with e2fsprogs"
    return tools.why_no_control_plane()


@functools.cache
def fetch():
    """A folder with `host/`, which has QEMU, and the guest's `root/`, `vmlinuz` and `initrd`."""
    folder = tools.cache_folder(f"virtual-{SUITE}")
    with tools.locked(folder):
        if not (folder / "initrd").exists():
            with tempfile.TemporaryDirectory() as scratch:
                _fetch_host(_Apt(Path(scratch, "host")), folder / "host")
                _fetch_guest(Path(scratch), folder)
    return folder


def host_environment(folder):
    folders = (f"{folder}/host/{each}/x86_64-linux-gnu" for each in ("usr/lib", "lib"))
    return {"LD_LIBRARY_PATH": ":".join(folders)}


class _Apt:
    """apt with lists and a cache of its own. With a `source`, it takes nothing to be installed."""

    def __init__(self, folder, source=None):
        self._folder = folder
        for name in ("lists/partial", "cache/archives/partial"):
            (folder / name).mkdir(parents=True)
        options = {"Dir::State::Lists": folder / "lists", "Dir::Cache": folder / "cache"}
        if source:
            (folder / "source.list").write_text(source)
            (folder / "status").touch()
            options |= {
                "Dir::Etc::SourceList": folder / "source.list",
                "Dir::Etc::SourceParts": "-",
            }
            options |= {"Dir::State::status": folder / "status"}
        options["APT::Sandbox::User"] = "root"
        self._options = [f"-o{key}={value}" for key, value in options.items()]
        subprocess.run(["apt-get", "-qq", *self._options, "update"])  # another source may fail

    def run(self, program, *arguments):
        command = [program, *self._options, *arguments]
        archives = self._folder / "cache/archives"
        return subprocess.check_output(command, cwd=archives, text=True)

    def unpack(self, packages, into):
        """With what they depend on, and whatever has been downloaded before."""
        self.run(
            "apt-get", "install", "-qqy", "--download-only", "--no-install-recommends", *packages
        )
        shutil.rmtree(into, ignore_errors=True)
        into.mkdir()
        for package in sorted(self._folder.glob("cache/archives/*.deb")):
            subprocess.run(["dpkg-deb", "-x", package, into], check=True)


def _fetch_host(apt, into):
    apt.run(
        "apt-get", "download", "-qq", "qemu-system-x86", "qemu-system-data", "seabios", "ipxe-qemu"
    )
    apt.unpack(["qemu-system-x86"], into)
    (into / "mirror").write_text(
        apt.run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()[0]
    )


def _fetch_guest(scratch, folder):
    mirror, root = (folder / "host/mirror").read_text(), folder / "root"
    apt = _Apt(scratch / "guest", f"deb [signed-by={_KEYRING}] {mirror} {SUITE} main\n")
    needs = apt.run("apt-cache", "depends", "linux-image-cloud-amd64")
    release = re.search(r"linux-image-(\d\S+)", needs)[1]
    apt.run("apt-get", "download", "-qq", f"linux-binary-{release}", f"linux-modules-{release}")
    apt.unpack(_PACKAGES.split(), root)
    for name in ("passwd", "group"):
        shutil.copy(root / f"usr/share/base-passwd/{name}.master", root / "etc" / name)
    for command in (["/usr/sbin/depmod", release], ["/usr/bin/systemd-sysusers"]):
        subprocess.run(["chroot", root, *command], check=True, capture_output=True)
    kernel = next(each for each in root.rglob("vmlinuz*") if not each.is_symlink())
    kernel.replace(folder / "vmlinuz")
    _make_initrd(scratch / "initrd", root, root / "usr/lib/modules" / release, folder / "initrd")


def _make_initrd(tree, root, modules, initrd):
    """It loads the modules for the disk, and hands over to systemd."""
    for name in ("dev", "modules", "root"):
        (tree / name).mkdir(parents=True)
    shutil.copy(root / "usr/bin/busybox", tree)
    (tree / "init").write_text(_INIT)
    (tree / "init").chmod(0o755)
    rows = [
        line.replace(":", "").split() for line in (modules / "modules.dep").read_text().splitlines()
    ]
    wanted = [row for row in rows if Path(row[0]).name.partition(".")[0] in _BOOT_MODULES]
    for number, path in enumerate(dict.fromkeys(each for row in wanted for each in reversed(row))):
        (tree / f"modules/{number:02}.ko").write_bytes(
            lzma.decompress((modules / path).read_bytes())
        )
    listing = "\n".join(str(each.relative_to(tree)) for each in sorted(tree.rglob("*")))
    command = ["./busybox", "cpio", "-o", "-H", "newc"]
    initrd.write_bytes(subprocess.check_output(command, cwd=tree, input=listing.encode()))
