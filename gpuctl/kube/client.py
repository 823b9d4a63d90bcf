"""Calls to the API server, with JSON bodies.

A failed call is not repeated here, since only the caller knows what is safe to repeat. The one
exception is a patient client's call that the server has itself asked for again.
"""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from typing import TypeVar

import aiohttp
import msgspec
from msgspec import Struct

from gpuctl.errors import InputError, RunError
from gpuctl.kube.access import Access
from gpuctl.kube.decoding import Page as Page
from gpuctl.kube.decoding import Skipped, decode, decode_page, log_skipped
from gpuctl.objects.meta import Json

T = TypeVar("T")
Params = Mapping[str, str]

MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
JSON_PATCH = "application/json-patch+json"

WRITES_AT_ONCE = 128
"""For a burst. It keeps an API server busy, and fits the 300 places that its default queues have
for one user: https://kubernetes.io/docs/concepts/cluster-administration/flow-control/."""

_MOST_CONNECTIONS = WRITES_AT_ONCE + 64  # so that no watch, or read of a Lease, waits for a burst
_TIMEOUT_S = 15.0
_PAGE_SIZE = 500
_MOST_RETRIES = 10  # as in https://github.com/kubernetes/client-go/blob/master/rest/request.go


class ApiError(RunError):
    """A call failed. `status` is 0 if no answer came, and a write may then still land."""

    def __init__(self, status: int, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.invites_retry = retry_after_s is not None
        self.retry_after_s = retry_after_s or 0.0

    @property
    def transient(self) -> bool:
        return self.status in (0, 408, 429) or self.status >= 500


class _Failure(Struct):
    message: str


class Client:
    """A connection to one cluster. Use it as ``async with Client(access) as client``.

    A `patient` one is for commands: like kubectl, it waits out a Retry-After and calls again.
    A service has deadlines to keep, and backs off by itself.
    """

    def __init__(self, access: Access, *, patient: bool = False) -> None:
        self.access, self._patient = access, patient
        self._authorized_until = 0.0
        self._logging_in = asyncio.Lock()

    async def __aenter__(self) -> "Client":
        self._tls = self.access.tls()
        await self.headers()
        own = (("User-Agent", "gpuctl"), ("Accept", "application/json"))
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_MOST_CONNECTIONS),
            headers=[*own, *self.access.impersonation],
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def headers(self) -> dict[str, str]:
        """The current credentials, for a call that does not go through this client."""
        now = asyncio.get_running_loop().time
        if now() >= self._authorized_until:
            async with self._logging_in:
                if now() >= self._authorized_until:
                    await self._log_in()
                    self._authorized_until = now() + self.access.credentials.lifetime_s
        header = self.access.credentials.authorization
        return {"Authorization": header} if header else {}

    async def _log_in(self) -> None:
        certificate = self.access.credentials.certificate_pem
        try:
            await asyncio.to_thread(self.access.log_in)
            if self.access.credentials.certificate_pem != certificate:
                self._tls = (
                    self.access.tls()
                )  # connections are pooled by context, so none is reused
        except (InputError, RunError) as error:
            raise ApiError(401, str(error)) from error

    async def _call(
        self,
        method: str,
        path: str,
        params: Params | None,
        timeout_s: float,
        body: object = None,
        content_type: str = "application/json",
    ) -> aiohttp.ClientResponse:
        """The caller reads the reply to its end, or releases it."""
        response = await self._session.request(
            method,
            self.access.server + path,
            params=params,
            data=None if body is None else aiohttp.BytesPayload(msgspec.json.encode(body)),
            headers={**await self.headers(), "Content-Type": content_type},
            timeout=_timeout(timeout_s),
            ssl=self._tls,
            server_hostname=self.access.server_name,
            proxy=self.access.proxy,
        )
        if response.status >= 300:
            raise await self._failure(method, path, response)
        return response

    def _unreachable(self, error: Exception) -> ApiError:
        cause = str(error) or "no answer in time"
        if isinstance(error, aiohttp.ClientHttpProxyError):  # its text has the proxy's password
            cause = f"the proxy answered {error.status} {error.message}"
        return ApiError(0, f"cannot reach the cluster at {self.access.server}: {cause}")

    async def _failure(self, method: str, path: str, response: aiohttp.ClientResponse) -> ApiError:
        if response.status == 401:
            self._authorized_until = 0.0
        body = await response.read()
        try:
            message = decode(body, _Failure).message
        except InputError:
            message = body[:200].decode(errors="replace").strip()
        wait = response.headers.get("Retry-After", "")
        text = f"{method} {path}: {message} ({response.status})"
        return ApiError(response.status, text, float(wait) if wait.isdecimal() else None)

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
        """The body of the reply. Raises `ApiError`."""
        attempts = itertools.count()
        while True:
            try:
                reply = await self._call(method, path, params, timeout_s, body, content_type)
                return await reply.read()
            except (aiohttp.ClientError, OSError) as error:
                raise self._unreachable(error) from error
            except ApiError as error:
                # An eviction's 429 is its answer: a disruption budget forbids it.
                throttled = error.status == 429 and not path.endswith("/eviction")
                harmless = throttled or (error.status >= 500 and method == "GET")
                invited = self._patient and harmless and error.invites_retry
                if not invited or next(attempts) == _MOST_RETRIES:
                    raise
                await asyncio.sleep(error.retry_after_s)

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
        """Delete an object. It is no error if it is gone or, given its `uid`, has been replaced."""
        with tolerate(404, 409):
            await self.request("DELETE", path, {"preconditions": {"uid": uid}} if uid else None)

    async def pages(
        self, path: str, kind: type[T], params: Params | None = None, skipped: Skipped = log_skipped
    ) -> AsyncIterator[Page[T]]:
        """One consistent snapshot of a collection. An unreadable item goes to `skipped`."""
        token = ""
        while True:
            paging = {**(params or {}), "limit": str(_PAGE_SIZE), "continue": token}
            body = await self.request("GET", path, params=paging, timeout_s=60)
            with _expecting_json():
                page = decode_page(body, kind, skipped)
            yield page
            if not (token := page.metadata.token):
                return

    async def items(
        self, path: str, kind: type[T], params: Params | None = None, skipped: Skipped = log_skipped
    ) -> list[T]:
        """The items of all `pages`."""
        pages = self.pages(path, kind, params, skipped)
        return [item async for page in pages for item in page.items or ()]

    async def lines(
        self, path: str, params: Params, timeout_s: float
    ) -> AsyncGenerator[bytes, None]:
        """The lines of a streamed reply, after an empty one that says the call was accepted.

        Lines may be of any length, which aiohttp's own reader forbids.
        """
        try:
            async with await self._call("GET", path, params, timeout_s) as response:
                yield (rest := b"")
                async for chunk in response.content.iter_any():
                    *lines, rest = (rest + chunk).split(b"\n")
                    for line in lines:
                        yield line
        except (aiohttp.ClientError, OSError) as error:
            raise self._unreachable(error) from error


class tolerate(contextlib.AbstractContextManager[None, bool]):
    """Ignore an `ApiError` that has one of these statuses."""

    def __init__(self, *statuses: int) -> None:
        self._statuses = statuses

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> bool:
        return isinstance(error, ApiError) and error.status in self._statuses


@functools.lru_cache(maxsize=32)
def _timeout(total_s: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=total_s, sock_connect=5)


def _decode(body: bytes, kind: type[T]) -> T:
    with _expecting_json():
        return decode(body, kind)


@contextlib.contextmanager
def _expecting_json() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ApiError(0, f"the API server's answer is not what was asked for: {error}") from error
