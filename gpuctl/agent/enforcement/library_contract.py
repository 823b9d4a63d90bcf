"""What HAMi-core asks of a container, and the traces by which it shows that it has loaded.

Paths in comments are those of https://github.com/Project-HAMi/HAMi-core.
"""

import contextlib
import fcntl
import os
import re
import signal
import struct
import sys
from pathlib import Path

from gpuctl.agent.edits import Edits
from gpuctl.agent.gpu.base import MIB, Advice

LIBRARY, PRELOAD, CACHE = "libvgpu.so", "ld.so.preload", "limits.cache"
INSIDE = {
    LIBRARY: "/usr/local/vgpu/libvgpu.so",  # it opens itself by this path (src/libvgpu.c)
    PRELOAD: "/etc/ld.so.preload",
    CACHE: "/usr/local/vgpu/limits.cache",
}
"""Where a container has each of its own files."""
LOCK_FOLDER = "/tmp/vgpulock"
"""Older releases take a lock here while a process looks for itself in NVML's list."""

SUPPLY = "set limitLibraryImage to HAMi's image, or limitLibrary to HAMi-core's libvgpu.so"

# The start of shared_region_t in src/multiprocess/multiprocess_memory_limit.h: a flag, the major
# version, and after the cards' UUIDs a limit in bytes for each card.
_REGION = struct.Struct("=iI1592x16Q")
_INITIALIZED, _MAJOR_VERSION = 19920718, 1
# Of Elf64_Ehdr: magic and class, type, machine, and the section table's offset and two sizes.
_ELF = struct.Struct("<5s11xHH20xQ10xHH")
_SHARED_OBJECT = 3
_CACHE_VARIABLE = "CUDA_DEVICE_MEMORY_SHARED_CACHE"


def variables(cards: int, memory_mib: int, compute: int, cache: str) -> dict[str, str]:
    """Each card gets the same limits, since CUDA's order of the cards is not known here."""
    # The numbered ones outrank the plain one, so they are set too, in case the image has them.
    suffixes = ["", *(f"_{index}" for index in range(cards))]
    return {
        **{f"CUDA_DEVICE_MEMORY_LIMIT{suffix}": f"{memory_mib}m" for suffix in suffixes},
        "CUDA_DEVICE_SM_LIMIT": str(compute),
        _CACHE_VARIABLE: cache,
        # Without this, HAMi's monitor decides whether to throttle.
        "GPU_CORE_UTILIZATION_POLICY": "force" if compute else "disable",
    }


def is_preloaded(edits: Edits) -> bool:
    """Whether a container with these edits has the library."""
    return any(mount.container_path == INSIDE[LIBRARY] for mount in edits.mounts)


def oldest_glibc(library: Path) -> str:
    """The first release of glibc that has all that the library needs. Empty if any has."""
    releases = re.findall(rb"\0GLIBC_2\.([0-9]+)", library.read_bytes())
    return f"2.{max(map(int, releases))}" if releases else ""


def why_unusable(library: Path, folder: Path) -> Advice | None:
    """Why no copy of `library` in `folder` could be preloaded, as far as the files tell."""
    try:
        if not library.is_file():
            return Advice("is missing", SUPPLY)
        magic, kind, machine, table, entry_size, entries = _header(library)
        if (magic, kind) != (b"\x7fELF\x02", _SHARED_OBJECT):
            return Advice("is not a 64-bit shared library", SUPPLY)
        if machine != _header(Path(sys.executable))[2]:
            return Advice("was built for another processor", SUPPLY)
        if library.stat().st_size < table + entry_size * entries:  # it would crash every program
            return Advice("is cut short", SUPPLY)
        if _CACHE_VARIABLE.encode() not in library.read_bytes():
            return Advice("is not HAMi-core", SUPPLY)
        existing = next(each for each in (folder, *folder.parents) if each.exists())
        if os.statvfs(existing).f_flag & (os.ST_NOEXEC | os.ST_RDONLY):
            fix = "set limitLibraryDir to another folder"
            return Advice("would be copied to a read-only or noexec file system", fix)
    except OSError as error:
        return Advice(f"cannot be read ({error.strerror})", "check it as root")
    return None


def _header(path: Path) -> tuple[bytes, int, int, int, int, int]:
    with path.open("rb") as file:
        return _ELF.unpack(file.read(_ELF.size).ljust(_ELF.size, b"\0"))


def stated_limits_mib(cache: Path) -> list[int] | None:
    """Each card's limit as the library has it, where 0 is none. None until it has started.

    The container can write this file, so it may raise a level and must never cause an eviction.
    """
    with cache.open("rb") as file:
        head = file.read(_REGION.size)
    flag, major, *limits = _REGION.unpack(head.ljust(_REGION.size, b"\0"))
    started = (flag, major) == (_INITIALIZED, _MAJOR_VERSION)
    return [each // MIB for each in limits] if started else None


def is_counted(pid: int, cache: Path) -> bool | None:
    """Whether a process has the cache mapped, as the library does before CUDA starts.

    None if the process has ended.
    """
    try:
        rows = [row.split() for row in Path(f"/proc/{pid}/maps").read_bytes().splitlines()]
    except OSError:
        return None
    inode, name = b"%d" % cache.stat().st_ino, CACHE.encode()
    return any(row[4] == inode and row[-1].endswith(name) for row in rows) if rows else None


def empty_if_unused(cache: Path) -> None:
    """Drops what killed processes left: memory that still counts, and locks that are still held."""
    # Linux grants the lease only while nobody else has the file open, and holds back newcomers.
    with contextlib.suppress(OSError), cache.open("r+b") as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # the usual signal would end the agent
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        file.truncate(0)
