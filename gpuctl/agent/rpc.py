"""gRPC on Unix sockets, to and from the kubelet and the runtime. No other module imports it."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from gpuctl.errors import RunError

M = TypeVar("M", bound=Message)
Methods = Mapping[str, tuple[type[Message], Callable[[Any], Any]]]
"""By name, the request's type and what answers it: a coroutine, or a generator for a stream."""

CALL_S = 10.0


class Listener:
    """Services on one socket. An answer that raises `RunError` fails its call."""

    def __init__(
        self,
        socket: Path,
        service: str,
        methods: Methods,
        others: Mapping[str, Methods] | None = None,
    ) -> None:
        handlers = [
            grpc.method_handlers_generic_handler(name, {m: _handler(*e) for m, e in own.items()})
            for name, own in {service: methods, **(others or {})}.items()
        ]
        self._socket, self._server = socket, grpc.aio.server(handlers=handlers)

    async def start(self) -> None:
        """Raises `RunError`."""
        try:
            self._socket.unlink(missing_ok=True)
            self._server.add_insecure_port(f"unix:{self._socket}")
        except (OSError, RuntimeError) as error:
            raise RunError(f"cannot listen on {self._socket}: {error}") from error
        await self._server.start()

    async def stop(self, grace_s: float | None = None) -> None:
        """Calls under way get `grace_s` to finish."""
        await self._server.stop(grace_s)


def _handler(kind: type[Message], answer: Callable[[Any], Any]) -> Any:
    async def unary(request: Message, context: Any) -> Any:
        try:
            return await answer(request)
        except RunError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"gpuctl: {error}")

    async def stream(request: Message, _: object) -> Any:
        async with contextlib.aclosing(answer(request)) as replies:
            async for reply in replies:
                yield reply

    if inspect.isasyncgenfunction(answer):
        return grpc.unary_stream_rpc_method_handler(stream, kind.FromString, _serialize)
    return grpc.unary_unary_rpc_method_handler(unary, kind.FromString, _serialize)


async def call(
    socket: Path, method: str, request: Message, kind: type[M], timeout_s: float = CALL_S
) -> M:
    """One call. Raises `RunError`."""
    # A shared pool would remember the old kubelet's refusal, and back off for a second.
    options = [
        ("grpc.default_authority", "localhost"),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.max_receive_message_length", -1),
    ]
    try:
        async with grpc.aio.insecure_channel(f"unix:{socket}", options) as channel:
            send = channel.unary_unary(method, _serialize, kind.FromString)
            return await send(request, timeout=timeout_s)
    except grpc.aio.AioRpcError as error:
        raise RunError(f"{method} on {socket} failed: {error.details()}") from error


def identity(socket: Path) -> object:
    """It changes when the socket is replaced, and is None while there is none."""
    with contextlib.suppress(OSError):
        status = socket.stat()
        return status.st_ino, status.st_mtime_ns  # inode numbers are reused at once
    return None


def _serialize(message: Message) -> bytes:
    return message.SerializeToString()
