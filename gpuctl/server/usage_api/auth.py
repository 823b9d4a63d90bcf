"""Who calls the usage API, and whether they may. Both are the API server's word."""

import time
from collections.abc import Mapping
from urllib.parse import unquote

import msgspec
from aiohttp import web

from gpuctl.kube import paths
from gpuctl.kube.client import Client
from gpuctl.kube.watch import Mirror, by_name
from gpuctl.objects.meta import Json, Object
from gpuctl.runtime.tls.identity import client_cas_of

_CONFIG_MAP = "extension-apiserver-authentication"
_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
_KNOWN = "system:authenticated"
_REMEMBER_S = 10.0
_REMEMBERED = 1024


class _ConfigMap(Object):
    data: dict[str, str] = {}


class FrontProxy:
    """Trusts the API server as a proxy. Its `config` must be run beside it.

    See https://kubernetes.io/docs/tasks/extend-kubernetes/configure-aggregation-layer/.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self.config = Mirror(
            client,
            paths.path("/api/v1", "configmaps", "kube-system"),
            _ConfigMap,
            key=by_name,
            params={"fieldSelector": f"metadata.name={_CONFIG_MAP}"},
        )
        self._verdicts: dict[bytes, tuple[float, bool]] = {}

    def _data(self) -> Mapping[str, str]:
        return self.config.items.get(_CONFIG_MAP, _ConfigMap()).data

    def _listed(self, key: str) -> list[str]:
        text = self._data().get(f"requestheader-{key}") or "[]"
        return msgspec.json.decode(text, type=list[str] | None) or []

    def cas(self) -> str:
        return self._data().get("requestheader-client-ca-file", "")

    def caller(self, request: web.Request) -> Json | None:
        """The identity in the headers, but only from a connection that is the front proxy's."""
        connection = request.get_extra_info("ssl_object")
        certificate = connection.getpeercert() if connection else None
        if not certificate or not self.cas() or client_cas_of(connection) != self.cas():
            return None
        subject = [pair for part in certificate["subject"] for pair in part]
        common_names = [value for key, value in subject if key == "commonName"]
        allowed = self._listed("allowed-names")
        if allowed and (not common_names or common_names[-1] not in allowed):
            return None
        headers = request.headers
        user = next(filter(None, map(headers.get, self._listed("username-headers"))), None)
        groups = [g for name in self._listed("group-headers") for g in headers.getall(name, [])]
        # The API server's own calls for OpenAPI name no group. Its library adds this one too:
        # https://github.com/kubernetes/apiserver/blob/v0.34.1/pkg/authentication/group/authenticated_group_adder.go
        if user != "system:anonymous" and not {_KNOWN, "system:unauthenticated"} & {*groups}:
            groups.append(_KNOWN)
        extra: dict[str, list[str]] = {}
        for prefix in self._listed("extra-headers-prefix"):
            for name, value in headers.items():
                if name.lower().startswith(prefix.lower()):
                    extra.setdefault(unquote(name[len(prefix) :].lower()), []).append(value)
        return {"user": user, "groups": groups, "extra": extra} if user else None

    async def allows(self, caller: Json, attributes: Json) -> bool:
        spec, now = caller | attributes, time.monotonic()
        key = msgspec.json.encode(spec)
        if key not in self._verdicts or self._verdicts[key][0] < now:
            review = await self._client.post(_REVIEWS, {"spec": spec})
            if len(self._verdicts) >= _REMEMBERED:
                self._verdicts.clear()
            self._verdicts[key] = now + _REMEMBER_S, review["status"]["allowed"]
        return self._verdicts[key][1]
