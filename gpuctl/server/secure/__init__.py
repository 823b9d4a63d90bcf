"""What `serve` answers over TLS: the admission webhook and the usage API."""

from typing import Any


async def run(settings: Any, client: Any, view: Any, registry: Any) -> None:
    """Returns at once unless TLS is configured."""
