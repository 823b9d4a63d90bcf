"""Starting and stopping a long-running program."""

import asyncio
import json
import logging
import signal
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from gpuctl.config.common import ServiceSettings
from gpuctl.config.load import as_mapping
from gpuctl.errors import InputError, RunError
from gpuctl.text import printable

log = logging.getLogger("gpuctl")
S = TypeVar("S", bound=ServiceSettings)


class _OneLine(logging.Formatter):
    """Names and reasons come from users, and must not be able to forge a line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        moment = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        return f"{moment}.{int(record.msecs):03}Z {record.levelname} {printable(record.message)}"


def run_service(main: Callable[[S], Coroutine[Any, Any, None]], settings: S) -> None:
    """Log the settings and run `main`. SIGTERM and SIGINT cancel it, which is a clean stop."""
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    log.setLevel(settings.log_level.upper())
    log.info("effective settings %s", json.dumps(as_mapping(settings)))
    try:
        asyncio.run(_until_stopped(main(settings)))
    except ExceptionGroup as group:
        # A task group wraps the one-line errors that the command line knows how to print.
        first: BaseException = group
        while isinstance(first, ExceptionGroup):
            first = first.exceptions[0]
        if isinstance(first, InputError | RunError):
            raise first from None
        raise


async def _until_stopped(main: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(main)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        await task
    except asyncio.CancelledError:
        log.info("stopped")
