"""The files that NVIDIA's driver and toolkit leave on a host, for each way of installing them.

A library is a text file that says where it is from. The layouts follow these sources:

- https://github.com/NVIDIA/nvidia-container-toolkit: pkg/nvcdi for the specs, and
  cmd/nvidia-ctk-installer for the GPU Operator's folders.
- https://github.com/NVIDIA/gpu-operator: assets/state-container-toolkit for its configuration.
- https://github.com/GoogleCloudPlatform/container-engine-accelerators: cmd/nvidia_gpu.
"""

import yaml

VERSION = "580.95.05"
LIBRARIES = "/usr/lib/x86_64-linux-gnu"
OPERATOR_DRIVER = "/run/nvidia/driver"
OPERATOR_TOOLKIT = "/usr/local/nvidia/toolkit"
GKE_DRIVER = "/home/kubernetes/bin/nvidia"
HOOK = "/usr/bin/nvidia-cdi-hook"
# Of NVIDIA's hook, only what `ldconfig` does beside the cache: the link by each library's soname.
# https://github.com/NVIDIA/nvidia-container-toolkit/tree/main/cmd/nvidia-cdi-hook/update-ldcache
_UPDATE_LDCACHE = f"""#!/bin/sh
cd "$(sed 's/.*"bundle":"\\([^"]*\\)".*/\\1/')/rootfs{LIBRARIES}" || exit 0
for name in libcuda.so libnvidia-ml.so; do ln -sf $name.{VERSION} $name.1; done
"""


def write(root, path, text="", mode=0o644):
    (file := root / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    file.chmod(mode)


def driver(root, folder, origin, version=VERSION):
    """The libraries, each with the link that `ldconfig` makes."""
    for name in ("libcuda.so", "libnvidia-ml.so"):
        write(root, f"{folder}/{name}.{version}", f"{name} of {origin}\n")
        (link := root / folder.lstrip("/") / f"{name}.1").unlink(missing_ok=True)
        link.symlink_to(f"{name}.{version}")


def spec(kind, devices, libraries, hook):
    """`libraries` is their folder on the host."""
    options = ["ro", "nosuid", "nodev", "rbind", "rprivate"]
    files = [f"{name}.{VERSION}" for name in ("libcuda.so", "libnvidia-ml.so")]
    ldcache = ["nvidia-cdi-hook", "update-ldcache", "--folder", LIBRARIES]
    edits = {
        "env": ["NVIDIA_VISIBLE_DEVICES=void"],
        "hooks": [{"hookName": "createContainer", "path": hook, "args": ldcache}],
        "mounts": [
            {
                "hostPath": f"{libraries}/{f}",
                "containerPath": f"{LIBRARIES}/{f}",
                "options": options,
            }
            for f in files
        ],
    }
    entries = [
        {"name": name, "containerEdits": {"deviceNodes": [{"path": path} for path in paths]}}
        for name, paths in devices.items()
    ]
    whole = {"cdiVersion": "0.5.0", "kind": kind, "devices": entries, "containerEdits": edits}
    return yaml.safe_dump(whole, explicit_start=True)


def toolkit(root, devices=None, libraries=LIBRARIES, hook=HOOK):
    """Packages on the host, with the spec that their nvidia-cdi-refresh service keeps."""
    driver(root, libraries, "the host")
    write(root, hook, _UPDATE_LDCACHE, 0o755)
    devices = devices or {"all": ["/dev/nvidia0"]}
    write(root, "/run/cdi/nvidia.yaml", spec("nvidia.com/gpu", devices, libraries, hook))


def operator(root):
    """The GPU Operator from 25.10 on, with its driver container."""
    driver(root, OPERATOR_DRIVER + LIBRARIES, "the Operator")
    write(root, f"{OPERATOR_DRIVER}{LIBRARIES}/libc.so.6", "not the image's")
    write(root, hook := f"{OPERATOR_TOOLKIT}/nvidia-cdi-hook", _UPDATE_LDCACHE, 0o755)
    write(
        root,
        f"{OPERATOR_TOOLKIT}/.config/nvidia-container-runtime/config.toml",
        '[nvidia-container-runtime]\nmode = "cdi"\n'
        '[nvidia-container-runtime.modes.cdi]\ndefault-kind = "management.nvidia.com/gpu"\n',
    )
    every = {"all": [f"/dev/nvidia{number}" for number in range(4)]}
    text = spec("management.nvidia.com/gpu", every, OPERATOR_DRIVER + LIBRARIES, hook)
    write(root, "/run/cdi/management.nvidia.com-gpu.yaml", text)


def gke(root):
    """A folder that holds the driver alone. There is no toolkit."""
    driver(root, f"{GKE_DRIVER}/lib64", "GKE")
    write(root, f"{GKE_DRIVER}/vulkan/icd.d/nvidia_icd.json", "{}")
