"""Following a collection: list, watch, and list again when the watch cannot be resumed."""

import asyncio
import contextlib
import logging
import random
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from gpuctl.kube.client import ApiError, Client, Params
from gpuctl.objects.meta import Object

log = logging.getLogger(__name__)
T = TypeVar("T", bound=Object)

_WATCH_S = 60  # short, so that a connection that died silently is soon noticed
_FIRST_RETRY_S, _LAST_RETRY_S = 0.2, 3.0


class _Event(Struct):
    type: str
    object: msgspec.Raw


class _Status(Struct):
    code: int = 500
    message: str = ""


def by_uid(item: Object) -> str:
    return item.metadata.uid


def by_name(item: Object) -> str:
    return item.metadata.name


class Watch(Generic[T]):
    """Calls `changed` with each object's latest state and `deleted` with the key of one that left.

    It keeps only the keys. After a gap every object is reported again and deletions are inferred,
    so both callbacks must be safe to repeat.
    """

    def __init__(
        self,
        client: Client,
        path: str,
        kind: type[T],
        *,
        changed: Callable[[T], object],
        deleted: Callable[[str], object],
        key: Callable[[T], str] = by_uid,
        params: Params | None = None,
    ) -> None:
        self.synced = asyncio.Event()
        """Set once a list has been delivered, and clear again during a `resync`."""
        self.connected = False
        """False from a failed call until the next event or list."""
        self._client, self._path, self._kind, self._params = client, path, kind, dict(params or {})
        self._changed, self._deleted, self._key = changed, deleted, key
        self._keys: set[str] = set()
        self._version = ""
        self._following: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Never returns."""
        while True:
            self._following = following = asyncio.create_task(self._follow())
            try:
                await asyncio.wait([following])
            finally:
                following.cancel()
            if not following.cancelled():
                following.result()

    def resync(self) -> None:
        """Drop the stream and list afresh. `synced` is set only by a list begun after this call."""
        self.synced.clear()
        self._version = ""
        if self._following is not None:
            self._following.cancel()

    async def _follow(self) -> None:
        retry_s = _FIRST_RETRY_S
        while True:
            try:
                if not self._version:
                    await self._list()
                await self._stream()
                retry_s = _FIRST_RETRY_S
                await asyncio.sleep(0.05)  # a proxy that ends every stream must not make us spin
            except ApiError as error:
                # 504 is how a restored API server rejects a version from its own future.
                if error.status in (410, 504):
                    self._version = ""
                if error.status != 410 and (self.connected or retry_s == _FIRST_RETRY_S):
                    hint = "; is it installed? see `gpuctl manifests`" * (error.status == 404)
                    log.warning(
                        "watch failed, retrying path=%s error=%s%s", self._path, error, hint
                    )
                retry_s = _FIRST_RETRY_S if self.connected else retry_s
                self.connected = False
                await asyncio.sleep(max(retry_s * random.uniform(0.5, 1), error.retry_after_s))
                retry_s = min(retry_s * 2, _LAST_RETRY_S)

    async def _list(self) -> None:
        seen: set[str] = set()
        async for page in self._client.pages(self._path, self._kind, self._params):
            for item in page.items or ():
                key = self._key(item)
                seen.add(key)
                self._keys.add(key)
                self._changed(item)
        for key in self._keys - seen:
            self._deleted(key)
        self._keys, self._version, self.connected = seen, page.metadata.resource_version, True
        self.synced.set()

    async def _stream(self) -> None:
        params = self._params | {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": str(_WATCH_S),
        }
        lines = self._client.lines(self._path, params, _WATCH_S + 10)
        async with contextlib.aclosing(lines):
            async for line in lines:
                self._deliver(line)

    def _deliver(self, line: bytes) -> None:
        try:
            event = msgspec.json.decode(line, type=_Event)
            if event.type == "ERROR":
                status = msgspec.json.decode(event.object, type=_Status)
                raise ApiError(status.code, status.message)
            item = msgspec.json.decode(event.object, type=self._kind)
        except msgspec.DecodeError as error:
            raise ApiError(410, f"unreadable watch event: {error}") from error
        self.connected = True
        if event.type == "DELETED":
            self._keys.discard(self._key(item))
            self._deleted(self._key(item))
        elif event.type != "BOOKMARK":
            self._keys.add(self._key(item))
            self._changed(item)
        self._version = item.metadata.resource_version


class Mirror(Watch[T]):
    """A watch that keeps the objects in `items`, and calls `touched` with each key that changes."""

    def __init__(
        self,
        client: Client,
        path: str,
        kind: type[T],
        *,
        touched: Callable[[str], object] = lambda key: None,
        key: Callable[[T], str] = by_uid,
        params: Params | None = None,
    ) -> None:
        self.items: dict[str, T] = {}

        def changed(item: T) -> None:
            self.items[key(item)] = item
            touched(key(item))

        def deleted(gone: str) -> None:
            self.items.pop(gone, None)
            touched(gone)

        super().__init__(
            client, path, kind, changed=changed, deleted=deleted, key=key, params=params
        )
