"""How a burst's Bindings get onto the wire, over real sockets."""

import asyncio
import contextlib
import socket
from unittest.mock import Mock

from gpuctl.kube.access import Access
from gpuctl.kube.client import WRITES_AT_ONCE, Client
from gpuctl.server.direct.binds import Binds
from gpuctl.server.executor import Executor
from gpuctl.server.pacing import Pace

_WATCHES = 20  # more than `serve` has


@contextlib.asynccontextmanager
async def connected():
    """A client, and a function that accepts its next connection."""
    loop = asyncio.get_running_loop()
    with contextlib.ExitStack() as sockets:
        server = sockets.enter_context(socket.create_server(("127.0.0.1", 0), backlog=512))
        server.setblocking(False)

        async def accept():
            far, _ = await loop.sock_accept(server)
            return sockets.enter_context(far), await loop.sock_recv(far, 4096)

        access = Access(f"http://127.0.0.1:{server.getsockname()[1]}")
        async with asyncio.timeout(60), Client(access) as client:
            yield client, accept


async def answer(far, call):
    far.send(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}")
    return await call


def test_a_lease_is_read_while_all_of_a_bursts_writes_hang():
    async def main():
        async with connected() as (client, accept):
            calls = [client.request("POST", "/binding", {}) for _ in range(WRITES_AT_ONCE)]
            calls += [client.request("GET", "/watch") for _ in range(_WATCHES)]
            hanging = asyncio.gather(*calls)
            for _ in calls:
                await accept()
            read = asyncio.create_task(client.request("GET", "/lease"))
            far, head = await accept()
            assert head.startswith(b"GET /lease")
            assert await answer(far, read) == b"{}"
            assert not hanging.done()
            hanging.cancel()
            await asyncio.gather(hanging, return_exceptions=True)

    asyncio.run(main())


def test_a_binding_is_sent_before_the_cycle_goes_on():
    """Otherwise the API server would idle for as long as the next batch takes to decide."""

    async def main():
        async with connected() as (client, accept):
            first = asyncio.create_task(client.request("GET", "/opens-the-connection"))
            far, _ = await accept()
            await answer(far, first)

            executor, state = Executor(client, lambda: None), Mock(pods={"u": Mock(uid="u")})
            binder = Mock(bind=lambda *_: client.request("POST", "/binding", {}))
            binds = Binds(executor, state, binder, Mock())
            workers = asyncio.create_task(executor.queues[0].run())
            for _ in range(2):  # the queue starts its workers, and they go to sleep
                await asyncio.sleep(0)
            binds.start(Mock(plan=Mock(bookings=[Mock(uid="u")])), None)
            await binds.keep_pace(Pace(), at_end=True)
            far.settimeout(10)  # this blocks the loop, as the cycle would
            assert far.recv(4096).startswith(b"POST /binding")
            workers.cancel()

    asyncio.run(main())
