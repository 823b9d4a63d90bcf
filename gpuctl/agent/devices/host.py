"""The host's files, as seen from the agent's container."""

import errno
import os
import stat
from pathlib import Path, PurePosixPath

_MOST_LINKS = 40  # as in Linux


class Host:
    """A file system whose root is a folder here. Its paths are strings, and local ones `Path`s."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def resolve(self, path: str) -> str:
        """The path without links. The kernel would follow ``/var/run -> /run`` into our root."""
        done, left, links = PurePosixPath("/"), path.split("/")[::-1], 0
        while left:
            part = left.pop()
            if part in ("", ".", ".."):  # no link to read: the root itself may be ``/proc/1/root``
                done = done.parent if part == ".." else done
                continue
            step = done / part
            try:
                target = (self.root / step.relative_to("/")).readlink()
            except (OSError, ValueError):
                done = step
                continue
            if (links := links + 1) > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            done = PurePosixPath("/") if target.is_absolute() else done
            left += str(target).split("/")[::-1]
        return str(done)

    def local(self, path: str) -> Path:
        """Where the agent can open it."""
        return self.root / self.resolve(path).lstrip("/")

    def exists(self, path: str) -> bool:
        try:
            return self.local(path).exists()
        except OSError:
            return False

    def is_forbidden(self) -> bool:
        """Whether a security policy, such as SELinux, keeps the agent out of the root itself."""
        try:
            (self.root / "etc").stat()
        except OSError as error:
            return isinstance(error, PermissionError)
        return False

    def names_in(self, folder: str) -> list[str]:
        """Sorted. A folder that cannot be read has none."""
        try:
            return sorted(each.name for each in self.local(folder).iterdir())
        except OSError:
            return []

    def make_device_node(self, path: str, major: int, minor: int, mode: int) -> None:
        local = self.local(path)
        local.parent.mkdir(parents=True, exist_ok=True)
        os.mknod(local, stat.S_IFCHR, os.makedev(major, minor))
        local.chmod(mode)
