"""Objects as bytes, and an API server that follows a script and needs no socket."""

import asyncio

from gpuctl.kube.access import Access
from gpuctl.kube.client import Client

DEEP = "[" * 1100 + "]" * 1100


def pod(name, version=1, *, fields="{}", priority="0"):
    """`fields` and `priority` are JSON text."""
    return (
        f'{{"metadata":{{"name":"{name}","namespace":"ml","uid":"uid-{name}",'
        f'"managedFields":[{{"fieldsV1":{fields}}}],"resourceVersion":"{version}"}},'
        f'"spec":{{"nodeName":"n1","priority":{priority},"containers":[{{"name":"main"}}]}}}}'
    ).encode(errors="surrogateescape")


def pod_list(*items, version=1, token=""):
    head = f'{{"metadata":{{"resourceVersion":"{version}","continue":"{token}"}},"items":['
    return head.encode() + b",".join(items) + b"]}"


def event(kind, body):
    return b'{"type":"%s","object":%s}' % (kind.encode(), body)


class ScriptedClient(Client):
    """Answers each list with the next of `lists`, and each watch with the next of `streams`.

    The last of each is repeated. An exception is raised. A stream is lines and seconds to wait.
    """

    def __init__(self, lists, streams):
        super().__init__(Access("https://unused.invalid"))
        self.lists, self.streams = list(lists), list(streams)
        self.listed, self.watched_from = 0, []

    @staticmethod
    def _next(script):
        step = script.pop(0) if len(script) > 1 else script[0]
        if isinstance(step, Exception):
            raise step
        return step

    async def request(self, method, path, **_):
        self.listed += 1
        return self._next(self.lists)

    async def lines(self, path, params, timeout_s):
        self.watched_from.append(params["resourceVersion"])
        for step in [b"", *self._next(self.streams)]:
            if isinstance(step, bytes):
                yield step
            elif isinstance(step, Exception):
                raise step
            else:
                await asyncio.sleep(step)
