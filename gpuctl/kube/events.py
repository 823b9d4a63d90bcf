"""Events on pods and nodes."""

import asyncio
import logging

from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client
from gpuctl.objects.meta import Json, second_time

log = logging.getLogger(__name__)

_REPEAT_S = 300.0
_REMEMBERED = 4096


def pod_reference(namespace: str, name: str, uid: str) -> Json:
    return {"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid}


def node_reference(name: str) -> Json:
    # `kubectl describe node` looks for the name in place of the UID.
    return {"apiVersion": "v1", "kind": "Node", "name": name, "uid": name}


class Events:
    """Posts events, as best it can: a failure is logged, and a repeat waits five minutes."""

    def __init__(self, client: Client, component: str) -> None:
        self._client, self._component = client, component
        self._sent_at: dict[tuple[str, str, str], float] = {}

    async def emit(self, about: Json, reason: str, message: str, *, warning: bool = True) -> None:
        key, now_s = (about["uid"], reason, message), asyncio.get_running_loop().time()
        if now_s - self._sent_at.get(key, -_REPEAT_S) < _REPEAT_S:
            return
        if len(self._sent_at) >= _REMEMBERED:
            del self._sent_at[next(iter(self._sent_at))]
        self._sent_at[key] = now_s
        now = second_time()
        event = {
            "metadata": {"generateName": about["name"][:200].rstrip(".-") + "-"},
            "involvedObject": about,
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message[:1024],
            "source": {"component": self._component},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await self._client.post(
                paths.path("/api/v1", "events", about.get("namespace", "default")), event
            )
        except ApiError as error:
            self._sent_at.pop(key, None)
            log.warning("event not sent object=%s reason=%s error=%s", about["name"], reason, error)
