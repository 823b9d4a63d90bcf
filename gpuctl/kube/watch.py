"""Following a collection: list, watch, and list again when the watch cannot be resumed.

See https://kubernetes.io/docs/reference/using-api/api-concepts/#efficient-detection-of-changes.
Time is the event loop's.
"""

import asyncio
import contextlib
import logging
import random
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar, cast

import msgspec
from msgspec import Struct

from gpuctl.errors import InputError, RunError
from gpuctl.kube.client import ApiError, Client, Params
from gpuctl.kube.decoding import Skipped, Unreadable, decode, identify
from gpuctl.objects.meta import Object

log = logging.getLogger(__name__)
T = TypeVar("T", bound=Object)

_WATCH_S = 60  # short, so that a connection that died silently is soon noticed
_SETTLED_S = 1.0  # a watch that cannot be resumed is accepted too, and then ended at once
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

    An object that cannot be read, or for which `changed` raises, is logged and goes to `skipped`
    instead. It still exists: `changed` follows if it is mended, and `deleted` when it leaves.

    An `optional` collection that the cluster does not serve, or does not let us read, counts as
    listed, and is asked for again now and then.
    """

    def __init__(
        self,
        client: Client,
        path: str,
        kind: type[T],
        *,
        changed: Callable[[T], object],
        deleted: Callable[[str], object],
        skipped: Skipped = lambda item: None,
        key: Callable[[T], str] = by_uid,
        params: Params | None = None,
        optional: bool = False,
    ) -> None:
        self._optional = optional
        self.synced = asyncio.Event()
        """Set once a list has been delivered, and clear again during a `resync`."""
        self.connected = False
        """False from a failed call until the next event or list."""
        self.unreadable: dict[str, Unreadable] = {}
        """By key, the objects whose latest state was skipped."""
        self.path = path
        self._client, self._kind, self._params = client, kind, dict(params or {})
        self._changed, self._deleted, self._skipped, self._key = changed, deleted, skipped, key
        self._heard_at: float | None = None
        self._broken_at: float | None = None
        self._opened_at: float | None = None
        self._keys: set[str] = set()
        self._version = ""
        self._following: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Follow the collection until cancelled."""
        self._heard_at = _now()
        while True:
            self._following = following = asyncio.create_task(self._follow())
            try:
                await asyncio.wait([following])
            finally:
                following.cancel()
            if not following.cancelled():
                following.result()

    def silent_s(self) -> float:
        """For how long nothing has come from the API server. A healthy idle watch reaches 60."""
        return 0.0 if self._heard_at is None else _now() - self._heard_at

    def broken_s(self) -> float:
        """For how long changes may have been missed since a call failed; 0 once it has resumed."""
        return 0.0 if self._broken_at is None or self._settled() else _now() - self._broken_at

    def is_down(self, now_s: float, broken_s: float, silent_s: float) -> bool:
        """Whether it has been broken, or silent, for longer than that. Every write asks."""
        if self._heard_at is not None and now_s - self._heard_at > silent_s:
            return True
        return self._broken_at is not None and self.broken_s() > broken_s

    def _settled(self) -> bool:
        return self._opened_at is not None and _now() - self._opened_at >= _SETTLED_S

    def resync(self) -> None:
        """Drop the stream and list afresh. `synced` is set only by a list begun after this call."""
        self.synced.clear()
        self._version = ""
        if self._following is not None:
            self._following.cancel()

    async def _follow(self) -> None:
        retry_s = _FIRST_RETRY_S
        told: int | None = None  # the status that was last logged in this outage
        while True:
            try:
                if not self._version:
                    await self._list()
                await self._stream()
                retry_s = _FIRST_RETRY_S
                await asyncio.sleep(0.05)  # a proxy that ends every stream must not make us spin
            except ApiError as error:
                if self._optional and error.status in (403, 404):
                    await self._do_without(error, tell=error.status != told)
                    told = error.status
                    continue
                # The second is how a restored API server rejects a version from its own future.
                if error.status == 410 or "Too large resource version" in str(error):
                    self._version = ""
                if self._broken_at is None:
                    self._broken_at, retry_s, told = _now(), _FIRST_RETRY_S, None
                if error.status != told:
                    told = error.status
                    hint = ""
                    if error.status == 404:
                        hint = "; is it installed? see `gpuctl manifests`"
                    level = logging.INFO if error.status == 410 else logging.WARNING
                    log.log(
                        level, "watch failed, retrying path=%s error=%s%s", self.path, error, hint
                    )
                self.connected = False
                await asyncio.sleep(max(retry_s * random.uniform(0.5, 1), error.retry_after_s))
                retry_s = min(retry_s * 2, _LAST_RETRY_S)

    async def _do_without(self, error: ApiError, *, tell: bool) -> None:
        if tell:
            log.warning("doing without a watch path=%s error=%s", self.path, error)
        for key in list(self._keys) if error.status == 404 else ():
            self._delete(key)
        self._version = ""
        self._in_step()
        self.synced.set()
        await asyncio.sleep(_LAST_RETRY_S)

    def _in_step(self) -> None:
        self.connected, self._heard_at, self._broken_at = True, _now(), None

    async def _list(self) -> None:
        seen: set[str] = set()

        def skip(item: Unreadable) -> None:
            seen.add(self._skip(item))

        async for page in self._client.pages(self.path, self._kind, self._params, skip):
            self._heard_at = _now()
            seen.update(map(self._change, page.items or ()))
        for key in self._keys - seen:
            self._delete(key)
        self._version = page.metadata.resource_version
        self._in_step()
        self.synced.set()

    async def _stream(self) -> None:
        params = self._params | {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": str(_WATCH_S),
        }
        lines = self._client.lines(self.path, params, _WATCH_S + 10)
        try:
            async with contextlib.aclosing(lines):
                async for line in lines:
                    if line:
                        self._deliver(line)
                    elif self._opened_at is None:
                        self._opened_at = _now()
            if self._settled():  # bookmarks are optional, so a stream's proper end counts too
                self._heard_at = _now()
        finally:
            if self._settled():
                self._broken_at = None
            self._opened_at = None

    def _deliver(self, line: bytes) -> None:
        try:
            event = decode(line, _Event)
            if event.type == "ERROR":
                status = decode(event.object, _Status)
                raise ApiError(status.code, status.message)
        except InputError as error:
            log.warning("unreadable watch event, listing again path=%s error=%s", self.path, error)
            raise ApiError(410, "an event was lost") from error
        item: Object | Unreadable
        try:
            # A bookmark is an empty object of the kind, with nulls where a real one has lists.
            item = decode(event.object, Object if event.type == "BOOKMARK" else self._kind)
        except InputError as error:
            item = identify(event.object, str(error))
        if event.type == "DELETED":
            self._delete(self._key_of(item))
        elif event.type != "BOOKMARK":
            self._skip(item) if isinstance(item, Unreadable) else self._change(cast(T, item))
        self._version = item.metadata.resource_version or self._version
        self._in_step()

    def _key_of(self, item: Object | Unreadable) -> str:
        return self._key(cast(T, item))  # a key is made of metadata alone

    def _change(self, item: T) -> str:
        key = self._key(item)
        self._keys.add(key)
        try:
            self._changed(item)
        except Exception as error:  # a bug that one object provokes must not end the service
            node_name = getattr(getattr(item, "spec", None), "node_name", "")
            problem = f"{type(error).__name__}: {error}"
            unexpected = not isinstance(error, InputError | RunError)
            self._skip(Unreadable(item.metadata, node_name, problem), trace=unexpected)
        else:
            self.unreadable.pop(key, None)
        return key

    def _skip(self, item: Unreadable, *, trace: bool = False) -> str:
        key = self._key_of(item)
        if key not in self.unreadable or self.unreadable[key].problem != item.problem:
            words = "skipped an unreadable object path=%s name=%s error=%s"
            log.warning(words, self.path, item.name, item.problem, exc_info=trace)
        self._keys.add(key)
        self.unreadable[key] = item
        with self._surviving(key):
            self._skipped(item)
        return key

    def _delete(self, key: str) -> None:
        self._keys.discard(key)
        self.unreadable.pop(key, None)
        with self._surviving(key):
            self._deleted(key)

    @contextlib.contextmanager
    def _surviving(self, key: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            log.exception("a watch's callback failed path=%s key=%s", self.path, key)


class Mirror(Watch[T]):
    """A watch that keeps the objects in `items`, and calls `touched` with each key that changes.

    An object that becomes unreadable stays as it was last read.
    """

    def __init__(
        self,
        client: Client,
        path: str,
        kind: type[T],
        *,
        touched: Callable[[str], object] = lambda key: None,
        skipped: Skipped = lambda item: None,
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
            client,
            path,
            kind,
            changed=changed,
            deleted=deleted,
            skipped=skipped,
            key=key,
            params=params,
        )


def _now() -> float:
    return asyncio.get_running_loop().time()
