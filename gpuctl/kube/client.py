"""API calls with raw JSON bodies. Nothing here retries: only the caller knows what is safe to."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Generic, TypeVar

import aiohttp
import msgspec
from msgspec import Struct, field

from gpuctl.errors import RunError
from gpuctl.kube.access import Access
from gpuctl.objects.meta import Json

T = TypeVar("T")
Params = Mapping[str, str]

MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"

_TIMEOUT_S = 15.0
_CREDENTIALS_S = 60.0
_PAGE_SIZE = 500


class ApiError(RunError):
    """A call failed. `status` is 0 if no answer came, and a write may then still land."""

    def __init__(self, status: int, message: str, retry_after_s: float = 0.0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after_s = retry_after_s

    @property
    def transient(self) -> bool:
        return self.status in (0, 408, 429) or self.status >= 500


class _ListMeta(Struct, rename="camel"):
    resource_version: str = ""
    token: str = field(default="", name="continue")


class Page(Struct, Generic[T]):
    metadata: _ListMeta
    items: list[T] | None = None


class _Failure(Struct):
    message: str


class Client:
    """Use it as ``async with Client(access) as client``."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self._authorization: str | None = None
        self._authorized_until = 0.0
        self._logging_in = asyncio.Lock()

    async def __aenter__(self) -> "Client":
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self.access.tls(), limit=64),
            headers={"User-Agent": "gpuctl", "Accept": "application/json"},
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def headers(self) -> dict[str, str]:
        """The current credentials, for a call that does not go through this client."""
        if time.monotonic() >= self._authorized_until:
            async with self._logging_in:
                if time.monotonic() >= self._authorized_until:
                    self._authorization = await asyncio.to_thread(self.access.authorization)
                    self._authorized_until = time.monotonic() + _CREDENTIALS_S
        return {"Authorization": self._authorization} if self._authorization else {}

    @contextlib.asynccontextmanager
    async def _call(
        self,
        method: str,
        path: str,
        params: Params | None,
        timeout_s: float,
        body: object = None,
        content_type: str = "application/json",
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(
                method,
                self.access.server + path,
                params=params,
                data=None if body is None else msgspec.json.encode(body),
                headers={**await self.headers(), "Content-Type": content_type},
                timeout=aiohttp.ClientTimeout(total=timeout_s, sock_connect=5),
                server_hostname=self.access.server_name,
                proxy=self.access.proxy,
            ) as response:
                if response.status >= 300:
                    raise await self._failure(method, path, response)
                yield response
        except (aiohttp.ClientError, OSError) as error:
            cause = str(error) or "no answer in time"
            raise ApiError(
                0, f"cannot reach the cluster at {self.access.server}: {cause}"
            ) from error

    async def _failure(self, method: str, path: str, response: aiohttp.ClientResponse) -> ApiError:
        if response.status == 401:
            self._authorized_until = 0.0
        body = await response.read()
        try:
            message = msgspec.json.decode(body, type=_Failure).message
        except msgspec.DecodeError:
            message = body[:200].decode(errors="replace").strip()
        wait = response.headers.get("Retry-After", "")
        text = f"{method} {path}: {message} ({response.status})"
        return ApiError(response.status, text, float(wait) if wait.isdecimal() else 0.0)

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        params: Params | None = None,
        content_type: str = "application/json",
        timeout_s: float = _TIMEOUT_S,
    ) -> bytes:
        async with self._call(method, path, params, timeout_s, body, content_type) as response:
            return await response.read()

    async def get(
        self, path: str, kind: type[T], params: Params | None = None, timeout_s: float = _TIMEOUT_S
    ) -> T:
        return _decode(await self.request("GET", path, params=params, timeout_s=timeout_s), kind)

    async def find(self, path: str, kind: type[T], timeout_s: float = _TIMEOUT_S) -> T | None:
        """Like `get`, but None if there is no such object."""
        with tolerate(404):
            return await self.get(path, kind, timeout_s=timeout_s)
        return None

    async def post(self, path: str, body: object) -> Json:
        return _decode(await self.request("POST", path, body), Json)

    async def put(self, path: str, body: object) -> Json:
        return _decode(await self.request("PUT", path, body), Json)

    async def patch(self, path: str, body: object, content_type: str = MERGE_PATCH) -> Json:
        return _decode(await self.request("PATCH", path, body, content_type=content_type), Json)

    async def delete(self, path: str, *, uid: str | None = None) -> None:
        """Done if the object is gone, or, given its `uid`, if its name has passed to another."""
        with tolerate(404, 409):
            await self.request("DELETE", path, {"preconditions": {"uid": uid}} if uid else None)

    async def pages(
        self, path: str, kind: type[T], params: Params | None = None
    ) -> AsyncIterator[Page[T]]:
        """One consistent snapshot of a collection."""
        token = ""
        while True:
            paging = {**(params or {}), "limit": str(_PAGE_SIZE), "continue": token}
            page = await self.get(path, Page[kind], paging, timeout_s=60)  # type: ignore[valid-type]
            yield page
            if not (token := page.metadata.token):
                return

    async def items(self, path: str, kind: type[T], params: Params | None = None) -> list[T]:
        return [item async for page in self.pages(path, kind, params) for item in page.items or ()]

    async def lines(
        self, path: str, params: Params, timeout_s: float
    ) -> AsyncGenerator[bytes, None]:
        """A streamed reply. Lines may be of any length, which aiohttp's own reader forbids."""
        async with self._call("GET", path, params, timeout_s) as response:
            rest = b""
            async for chunk in response.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    yield line


class tolerate(contextlib.AbstractContextManager[None, bool]):
    """Ignore an `ApiError` that has one of these statuses."""

    def __init__(self, *statuses: int) -> None:
        self._statuses = statuses

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> bool:
        return isinstance(error, ApiError) and error.status in self._statuses


def _decode(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.DecodeError as error:
        raise ApiError(0, f"the API server's answer is not what was asked for: {error}") from error
