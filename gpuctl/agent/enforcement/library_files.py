"""The host folder from which containers get the limit library.

Each container has its own copy, so an upgrade never touches a library that is in use, and no two
tenants share a file.
"""

import contextlib
import os
import shutil
import stat
import time
from collections.abc import Container
from pathlib import Path

from gpuctl.agent.edits import Mount
from gpuctl.agent.enforcement import library_contract as contract
from gpuctl.agent.enforcement.library_contract import CACHE, INSIDE, LIBRARY, PRELOAD

_LOCK = "lock"  # the folder, and the one empty file that the library makes in it
_LARGEST_CACHE_BYTES = 16 * 2**20  # several times the size of shared_region_t
_ORPHAN_S = 300.0  # the kubelet can know of a pod before the agent's watch does


class LibraryFiles:
    """`on_host` is the folder's path on the host, and `local` where the agent can open it."""

    def __init__(self, on_host: str, local: Path) -> None:
        self.local, self._on_host = local, on_host.rstrip("/")

    def cache(self, uid: str, container: str) -> Path:
        return self.local / "pods" / uid / container / CACHE

    def has_library(self, uid: str, container: str) -> bool:
        return self.cache(uid, container).with_name(LIBRARY).is_file()

    def mounts(self, uid: str, container: str) -> tuple[Mount, ...]:
        """Single files, so that the container cannot put a link or a pipe in the cache's place."""
        folder = f"{self._on_host}/pods/{uid}/{container}"
        own = (Mount(to, f"{folder}/{name}", name != CACHE) for name, to in INSIDE.items())
        return (*own, Mount(contract.LOCK_FOLDER, f"{folder}/{_LOCK}"))

    def make(self, uid: str, container: str, library: Path | None) -> None:
        """Makes what is missing. With no `library` to copy, the container preloads nothing."""
        cache = self.cache(uid, container)
        (self.local / "pods").mkdir(mode=0o700, parents=True, exist_ok=True)
        (lock := cache.with_name(_LOCK)).mkdir(parents=True, exist_ok=True)
        lock.chmod(0o777)  # not sticky: some releases remove the lock file of another user
        copy = cache.with_name(LIBRARY)
        if library and not (copy.is_file() and copy.stat().st_size):
            _write(copy, library.read_bytes(), 0o755)
        elif not copy.is_file():
            _write(copy, b"", 0o755)
        preloaded = f"{INSIDE[LIBRARY]}\n" if copy.stat().st_size else ""
        _write(cache.with_name(PRELOAD), preloaded.encode(), 0o644)
        if not cache.is_file():
            _write(cache, b"", 0o666)
        contract.empty_if_unused(cache)

    def trim(self, uid: str, container: str) -> None:
        """Drops what a container has stored in its two writable mounts, which no limit counts."""
        cache = self.cache(uid, container)
        with contextlib.suppress(FileNotFoundError):
            if cache.stat().st_size > _LARGEST_CACHE_BYTES:
                os.truncate(cache, _LARGEST_CACHE_BYTES)
            for path in cache.with_name(_LOCK).iterdir():
                found = path.lstat()
                if stat.S_ISDIR(found.st_mode):
                    shutil.rmtree(path, ignore_errors=True)
                elif path.name != _LOCK or found.st_size or found.st_blocks:
                    path.unlink()

    def remove(self, uid: str, container: str = "") -> None:
        shutil.rmtree(self.local / "pods" / uid / container, ignore_errors=True)

    def remove_orphans(self, live_uids: Container[str]) -> None:
        """For pods that ended while no agent ran."""
        for folder in self.local.glob("pods/*"):
            if folder.name not in live_uids and time.time() - folder.stat().st_mtime > _ORPHAN_S:
                self.remove(folder.name)


def _write(path: Path, content: bytes, mode: int) -> None:
    """Whole or not at all, even across a loss of power: half a library crashes every program."""
    if path.is_dir():  # the runtime makes one where a mount's source is missing
        shutil.rmtree(path)
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.chmod(mode)
    draft.replace(path)
