"""Prometheus' HTTP API, asked in parts that are as small as the server needs them to be.

https://prometheus.io/docs/prometheus/latest/querying/api/
"""

import base64
import http.client
import json
import re
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from gpuctl.core.ledger.arrays import Floats, Ints
from gpuctl.errors import InputError, RunError
from gpuctl.inputs.usage import DAY_S, MAX_REPLY_BYTES, Span
from gpuctl.text import printable, quoted

T = TypeVar("T")

TOKEN_VARIABLE = "GPUCTL_PROMETHEUS_TOKEN"
_TIMEOUT_S = 150  # a little over the server's own default
_LONGEST_URL = 4000
_LEAST_WINDOW_S = 600
_RANGE_S = 2 * DAY_S  # at each step the server looks at every pod that the whole range has
_TOO_MUCH = re.compile(
    r"resolution|points|samples|exceed|limit|timed? ?out|too (many|long|large|much)", re.IGNORECASE
)


class Series(Struct, gc=False):
    metric: dict[str, str] = {}
    value: tuple[float, float] | None = None
    values: list[tuple[float, float]] = []

    @property
    def figure(self) -> float:
        return self.value[1] if self.value else float("nan")


class _Data(Struct):
    result: list[Series] = []


class _Reply(Struct):
    status: str
    data: _Data | None = None
    error: str = ""
    warnings: list[str] = []


class _TooMuch(RunError):
    """The server would answer a smaller question."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would take the token to a server that the user did not name."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def literal(text: str) -> str:
    """A label's value in a query. PromQL reads JSON's escapes."""
    return json.dumps(text, ensure_ascii=False)


class Prometheus:
    """A name and password in the URL are sent as basic authentication, and never shown."""

    def __init__(self, url: str, token: str = "", headers: Mapping[str, str] = {}) -> None:
        try:
            parts = urllib.parse.urlsplit(url.strip())
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or not re.fullmatch("[!-~]+", url.strip()):
            shown = quoted(re.sub(r"[^/]*@", "", url))
            raise InputError(f"--prometheus {shown}: write a URL such as http://localhost:9090")
        path = re.sub(r"(/api/v1(/query(_range)?)?|/graph|/query)?/*$", "", parts.path, count=1)
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
        self.warnings: dict[str, None] = {}
        """What the server said of its own answers, such as that a store was left out."""
        self._headers = dict(headers)
        if token:
            self._headers["Authorization"] = f"Bearer {token}"
        elif parts.username:
            secret = urllib.parse.unquote(f"{parts.username}:{parts.password or ''}")
            self._headers["Authorization"] = f"Basic {base64.b64encode(secret.encode()).decode()}"
        if not all(re.fullmatch("[ -~]*", k + v) for k, v in self._headers.items()):
            raise InputError("the token or a header for Prometheus is not one line of plain text")
        self._opener = urllib.request.build_opener(_NoRedirects)
        self._most_points, self._longest_s = 2000, 7.0 * DAY_S

    def at(self, query: str, time_s: float, lookback_s: float | None = None) -> list[Series]:
        """The query's value at one time."""
        return self._ask("query", lookback_s, query=query, time=f"{time_s:.3f}")

    def over(
        self, query: str, times_s: Floats, lookback_s: float | None = None
    ) -> Iterator[tuple[dict[str, str], Ints, Floats]]:
        """Its values at evenly spaced times: labels, positions among the times, and figures.

        A series may come in several parts.
        """
        step_s, first = float(times_s[1] - times_s[0]) if len(times_s) > 1 else 1.0, 0
        while first < len(times_s):
            part = times_s[first : first + min(self._most_points, int(_RANGE_S / step_s) + 1)]
            span = {"start": f"{part[0]:.3f}", "end": f"{part[-1]:.3f}", "step": f"{step_s:g}"}
            try:
                found = self._ask("query_range", lookback_s, query=query, **span)
            except _TooMuch:
                if len(part) == 1:
                    raise
                self._most_points = len(part) // 2
                continue
            for series in found:
                stamps, figures = np.array(series.values, float).reshape(-1, 2).T
                # A caching front end may move the times to multiples of the step.
                at = np.round((stamps - times_s[0]) / step_s).astype(np.int64)
                sound = (at >= first) & (at < first + len(part)) & np.isfinite(figures)
                yield series.metric, at[sound], figures[sound]
            first += len(part)

    def in_windows(self, period: Span, ask: Callable[[float, str], T]) -> Iterator[tuple[Span, T]]:
        """Cover a period from its end. `ask` gets a window's end, and its length for a query."""
        start_s, end_s = period
        while end_s - start_s >= 1:
            length_s = int(min(self._longest_s, end_s - start_s))
            try:
                yield (end_s - length_s, end_s), ask(end_s, f"{length_s}s")
                end_s -= length_s
            except _TooMuch:
                if length_s <= _LEAST_WINDOW_S:
                    raise
                self._longest_s = length_s // 2

    def _ask(self, route: str, lookback_s: float | None, **fields: str) -> list[Series]:
        if lookback_s is not None:
            fields["lookback_delta"] = f"{lookback_s:.0f}"
        form, url = urllib.parse.urlencode(fields), f"{self.url}/api/v1/{route}"
        request = urllib.request.Request(f"{url}?{form}", headers=self._headers)
        if len(form) > _LONGEST_URL:
            request = urllib.request.Request(url, form.encode(), self._headers)
        status, body = self._fetch(request)
        try:
            reply = msgspec.json.decode(body, type=_Reply, strict=False)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            reply = None
        if status == 200 and reply and reply.status == "success" and reply.data:
            self.warnings |= dict.fromkeys(reply.warnings)
            return reply.data.result
        raise self._refusal(status, reply.error if reply else body[:200].decode(errors="replace"))

    def _fetch(self, request: urllib.request.Request) -> tuple[int, bytes]:
        try:
            try:
                response = self._opener.open(request, timeout=_TIMEOUT_S)
            except urllib.error.HTTPError as refused:
                response = refused
            with response:
                stated = response.headers.get("Content-Length", "")
                too_long = stated.isdecimal() and float(stated) > MAX_REPLY_BYTES
                body = b"" if too_long else response.read(MAX_REPLY_BYTES + 1)
        except (OSError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise RunError(
                f"cannot read from Prometheus at {self.url}: {reason}; check the URL, and for a "
                "private certificate authority set SSL_CERT_FILE"
            ) from error
        if too_long or len(body) > MAX_REPLY_BYTES:
            raise RunError(
                f"Prometheus at {self.url} sent a reply past the limit of "
                f"{MAX_REPLY_BYTES >> 20} MiB; ask for a shorter period with --since"
            )
        return response.status, body

    def _refusal(self, status: int, said: str) -> RunError:
        where, said = f"Prometheus at {self.url}", printable(" ".join(said.split())[:200])
        if status in (401, 403):
            return RunError(
                f"{where} refuses access (HTTP {status}); put a token in {TOKEN_VARIABLE}, or give "
                "--prometheus-token-file"
            )
        if 300 <= status < 400:
            return RunError(
                f"{where} redirects elsewhere (HTTP {status}), as to a login page; give the URL of "
                "its API, and a token"
            )
        if status in (413, 504) or (status in (400, 422, 500, 503) and _TOO_MUCH.search(said)):
            return _TooMuch(f"{where} refuses even the smallest query ({said}); raise its limits")
        if status in (200, 404, 405):
            return RunError(f"{self.url} does not answer as Prometheus' API does; check the URL")
        return RunError(f"{where} answered HTTP {status} ({said}); try again once it is well")
