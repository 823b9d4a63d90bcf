"""Build gpuctl as one file that needs no Python: ``python packaging/executable.py [FOLDER]``.

It runs on any Linux whose C library is at least as new as that of the machine that built it.
"""

import pkgutil
import sys
import tempfile
from pathlib import Path

import kubernetes
import PyInstaller.__main__

ROOT = Path(__file__).resolve().parent.parent
# Installed beside gpuctl for development, and found only through optional imports.
LEFT_OUT = ("hypothesis", "mypy", "pytest", "setuptools", "tkinter", "rich", "pygments")


def unused_api_modules() -> list[str]:
    """gpuctl takes only the kubeconfig loader from the client, whose API is most of a build."""
    client = Path(kubernetes.__file__).parent / "client"
    return [
        module.name
        for part in ("api", "models")
        for module in pkgutil.iter_modules([str(client / part)], f"kubernetes.client.{part}.")
        if module.name not in sys.modules
    ]


def build(folder: Path) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        PyInstaller.__main__.run(
            [
                str(ROOT / "gpuctl/__main__.py"),
                *("--name", "gpuctl", "--onefile", "--noconfirm", "--log-level", "WARN"),
                *("--paths", str(ROOT), "--collect-submodules", "gpuctl"),
                *("--collect-data", "gpuctl", "--copy-metadata", "gpuctl"),
                *(f"--exclude-module={name}" for name in (*LEFT_OUT, *unused_api_modules())),
                *("--distpath", str(folder), "--workpath", scratch, "--specpath", scratch),
            ]
        )
    return folder / "gpuctl"


if __name__ == "__main__":
    print(build(Path(sys.argv[1]) if sys.argv[1:] else ROOT / "dist"))
