"""Starting and stopping a long-running program."""

import asyncio
import json
import logging
import signal
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from gpuctl.config.common import ServiceSettings
from gpuctl.config.load import as_mapping
from gpuctl.errors import InputError, RunError
from gpuctl.runtime import logs

log = logging.getLogger("gpuctl")
S = TypeVar("S", bound=ServiceSettings)


def run_service(main: Callable[[S], Coroutine[Any, Any, None]], settings: S) -> None:
    """Log the settings and run `main`. SIGTERM and SIGINT cancel it, which is a clean stop."""
    logs.set_up(settings.log_level, settings.log_format)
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
