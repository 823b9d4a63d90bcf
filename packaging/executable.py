"""Build gpuctl as one file that needs no Python: ``python packaging/executable.py [FOLDER]``.

It runs on any Linux whose C library is at least as new as that of the machine that built it.
"""

import argparse
import pkgutil
import sys
import tempfile
from pathlib import Path

import kubernetes
import PyInstaller.__main__

ROOT = Path(__file__).resolve().parent.parent
# Installed beside gpuctl for development, and found only through optional imports.
LEFT_OUT = ("hypothesis", "mypy", "pytest", "setuptools", "tkinter", "rich", "pygments")
# Libraries import these only inside functions that build, test or debug.
NEVER_CALLED = ("grpc_tools", "numpy.f2py", "numpy.testing", "doctest", "pdb", "pydoc_data")


def unused_api_modules() -> list[str]:
    """gpuctl takes only the kubeconfig loader from the client, whose API is most of a build."""
    client = Path(kubernetes.__file__).parent / "client"
    return [
        module.name
        for part in ("api", "models")
        for module in pkgutil.iter_modules([str(client / part)], f"kubernetes.client.{part}.")
        if module.name not in sys.modules
    ]


def build(folder: Path, *, unpacked: bool = False) -> Path:
    """Build FOLDER/gpuctl and, if asked, the same program as the folder FOLDER/unpacked/gpuctl."""
    forms = {"--onefile": folder} | ({"--onedir": folder / "unpacked"} if unpacked else {})
    left_out = (*LEFT_OUT, *NEVER_CALLED, *unused_api_modules())
    # The analysis of imports is most of a build, and the second form finds it in `scratch`.
    with tempfile.TemporaryDirectory() as scratch:
        for form, destination in forms.items():
            PyInstaller.__main__.run(
                [
                    str(ROOT / "gpuctl/__main__.py"),
                    *("--name", "gpuctl", form, "--noconfirm", "--log-level", "WARN"),
                    *("--paths", str(ROOT), "--collect-submodules", "gpuctl"),
                    *("--collect-data", "gpuctl", "--copy-metadata", "gpuctl"),
                    *("--collect-data", "celpy"),  # its grammar
                    *(f"--exclude-module={name}" for name in left_out),
                    *("--distpath", str(destination), "--workpath", scratch, "--specpath", scratch),
                ]
            )
    return folder / "gpuctl"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "dist")
    parser.add_argument(
        "--unpacked",
        action="store_true",
        help="also build FOLDER/unpacked/gpuctl/, which starts sooner and writes nothing",
    )
    print(build(**vars(parser.parse_args())))
