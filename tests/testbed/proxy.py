"""A proxy in front of the test cluster's API server, through which faults are injected."""

import asyncio
import contextlib
import json
import ssl
import threading

import aiohttp
from aiohttp import web

from tests.testbed import specs
from tests.testbed.processes import free_port


class FaultyApi:
    """Programs that use `kubeconfig` see the real API server, apart from what is asked for here."""

    def __init__(self, cluster, token=None):
        """An agent needs a `token`, which it also shows to its kubelet."""
        self._cluster, self._port = cluster, free_port()
        self._faults, self._streams = [], set()
        self.held = []
        """Bindings that were answered with a timeout and have not been sent yet."""
        self.deaf = False
        """While set, watches deliver nothing."""
        self.kubeconfig = cluster.state / f"faulty-{self._port}.kubeconfig"
        config = specs.kubeconfig(f"http://127.0.0.1:{self._port}")
        config["users"][0]["user"] = {"token": token} if token else {}
        self.kubeconfig.write_text(json.dumps(config))

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._call(self._open())
        return self

    def __exit__(self, *_):
        self.expire_watches()
        self._call(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def fail(self, suffix, fault, times=1):
        """The next writes to a path with this ending get a status, or `lands` or `held`.

        Both of those answer 504: after the write was made, or before it is.
        """
        self._faults += [(suffix, fault)] * times

    @property
    def pending(self):
        return len(self._faults)

    def heal(self):
        self._faults.clear()
        self.deaf = False

    def release_held(self):
        """Send the held writes at last. Returns their statuses."""
        held, self.held = self.held, []
        return [self._call(self._send(*each)) for each in held]

    def expire_watches(self):
        """End every watch with 410 Gone, losing whatever it had not delivered."""
        for task in list(self._streams):
            self._loop.call_soon_threadsafe(task.cancel)

    async def _open(self):
        pki = self._cluster.state / "pki"
        tls = ssl.create_default_context(cafile=pki / "ca.crt")
        tls.load_cert_chain(pki / "admin.crt", pki / "admin.key")
        connector = aiohttp.TCPConnector(ssl=tls, limit=0)
        self._session = aiohttp.ClientSession(self._cluster.server, connector=connector)
        self._runner = web.ServerRunner(
            web.Server(self._handle, access_log=None), shutdown_timeout=0.1
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port).start()

    async def _close(self):
        await self._runner.cleanup()
        await self._session.close()
        # A cancelled watch's TLS connection would wait for the server's goodbye, and so be leaked.
        for transport in list(self._loop._transports.values()):
            transport.abort()
        await asyncio.sleep(0)

    async def _send(self, method, path, options):
        with contextlib.suppress(aiohttp.ClientError):
            async with self._session.request(method, path, **options) as reply:
                return reply.status
        return 0

    async def _handle(self, request):
        headers = {
            key: request.headers[key]
            for key in ("Content-Type", "Accept")
            if key in request.headers
        }
        call = (
            request.method,
            request.rel_url,
            {"data": await request.read() or None, "headers": headers},
        )
        due = [
            each
            for each in self._faults
            if request.method != "GET" and request.path.endswith(each[0])
        ]
        if due:
            self._faults.remove(due[0])
            fault = due[0][1]
            if fault == "lands":
                await self._send(*call)
            elif fault == "held":
                self.held.append(call)
            return web.json_response(
                {"message": f"injected {fault}"}, status=fault if isinstance(fault, int) else 504
            )
        try:
            async with self._session.request(*call[:2], **call[2]) as reply:
                if "watch" not in request.query or reply.status != 200:
                    return web.Response(
                        status=reply.status,
                        body=await reply.read(),
                        content_type=reply.content_type,
                    )
                return await self._stream(request, reply)
        except (aiohttp.ClientError, ConnectionError):
            return web.json_response({"message": "the API server is down"}, status=503)

    async def _stream(self, request, reply):
        stream = web.StreamResponse()
        await stream.prepare(request)

        async def copy():
            partial = b""
            async for chunk in reply.content.iter_any():
                while self.deaf:
                    await asyncio.sleep(0.02)
                whole, newline, partial = (partial + chunk).rpartition(b"\n")
                await stream.write(whole + newline)

        task = asyncio.create_task(copy())
        self._streams.add(task)
        await asyncio.wait([task])
        self._streams.discard(task)
        with contextlib.suppress(ConnectionError):
            if task.cancelled():
                await stream.write(b'{"type": "ERROR", "object": {"code": 410}}\n')
            else:
                task.exception()  # either side may have hung up
        return stream
