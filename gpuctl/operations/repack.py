"""`gpuctl repack --apply`: having `serve` empty nodes in turn, and showing how it goes."""

import asyncio
import contextlib
import uuid
from collections.abc import Sequence

from gpuctl.errors import RunError
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client, tolerate
from gpuctl.objects import repack_lease
from gpuctl.objects.meta import Json, Loose, micro_time
from gpuctl.objects.repack_lease import LAPSE_S, ORDER, PROGRESS, Order, OrderedMove, Progress
from gpuctl.operations.progress import Say
from gpuctl.scheduling.repack import Step
from gpuctl.text import counted

_POLL_S = 0.5
_ANSWER_S = 45.0  # long enough for a standby to take over


async def apply(
    client: Client,
    namespace: str,
    steps: Sequence[Step],
    timeout_s: float,
    say: Say,
    *,
    surge: bool = False,
) -> None:
    """Raises `RunError` if it stops early. However it ends, `serve` opens the nodes again."""
    run = _Run(client, namespace, say)
    await run.acquire()
    try:
        for number, step in enumerate(steps, 1):
            moves = counted(len(step.moves), "move")
            say(f"emptying {step.node} ({number} of {len(steps)}): {moves}")
            await run.empty(step, timeout_s, surge)
            say(f"{step.node} is empty")
    finally:
        with contextlib.suppress(ApiError):  # it lapses by itself
            await asyncio.shield(run.release())


class _Run:
    def __init__(self, client: Client, namespace: str, say: Say) -> None:
        self._client, self._namespace, self._say = client, namespace, say
        self._path, self._name = paths.leases(namespace, repack_lease.NAME), uuid.uuid4().hex
        self._now = asyncio.get_running_loop().time

    async def acquire(self) -> None:
        """Another holder is alive if it renews. Clocks differ, so that takes waiting to see."""
        with tolerate(409):
            lease = {"metadata": {"name": repack_lease.NAME}}
            await self._client.post(paths.leases(self._namespace), lease)
        first = await self._client.get(self._path, Loose)
        until_s, latest = self._now() + LAPSE_S, first
        while latest.spec.get("holderIdentity") and self._now() < until_s:
            await asyncio.sleep(_POLL_S)
            latest = await self._client.get(self._path, Loose)
            if latest.spec.get("renewTime") not in (None, first.spec.get("renewTime")):
                raise RunError("another `gpuctl repack --apply` is running; wait for it to end")
        spec = {"holderIdentity": self._name, "leaseDurationSeconds": int(LAPSE_S)}
        metadata = {
            "resourceVersion": latest.metadata.resource_version,
            "annotations": {ORDER: None},
        }
        await self._client.patch(self._path, {"metadata": metadata, "spec": spec})

    async def empty(self, step: Step, timeout_s: float, surge: bool) -> None:
        moves = tuple(
            OrderedMove(move.before.uid, move.after.node, tuple(g.uuid for g in move.after.grants))
            for move in step.moves
        )
        order = repack_lease.encode(Order(self._name, step.node, moves, timeout_s, surge))
        shown, heard_s = Progress("", ""), self._now()
        while not shown.done:
            lease = await self._renew({ORDER: order})
            progress = repack_lease.read(lease, PROGRESS, Progress)
            if (
                progress
                and (progress.run, progress.node) == (self._name, step.node)
                and progress != shown
            ):
                for move in step.moves[shown.moved : progress.moved]:
                    self._say(f"  {move.before.key} has been replaced")
                if progress.doing not in ("", shown.doing):
                    self._say(f"  {progress.doing}")
                shown, heard_s = progress, self._now()
            if shown.problem:
                raise RunError(
                    f"stopped at {step.node}: {shown.problem}; run it again for a new plan"
                )
            patience_s = _ANSWER_S + timeout_s + 60 if shown.run else _ANSWER_S
            if self._now() - heard_s > patience_s:
                raise RunError(
                    f"`gpuctl serve` does not answer in the namespace {self._namespace}; see "
                    "that it runs there, and is of this release"
                )
            if not shown.done:
                await asyncio.sleep(_POLL_S)

    async def release(self) -> None:
        lease = await self._client.get(self._path, Loose)
        if lease.spec.get("holderIdentity") == self._name:
            metadata = {"annotations": {ORDER: None, PROGRESS: None}}
            spec = {"holderIdentity": None, "renewTime": None}
            await self._client.patch(self._path, {"metadata": metadata, "spec": spec})

    async def _renew(self, annotations: Json) -> Loose | None:
        """None if the API server cannot be reached just now, or the Lease has just changed."""
        try:
            lease = await self._client.get(self._path, Loose)
            if lease.spec.get("holderIdentity") != self._name:
                raise RunError("another `gpuctl repack --apply` has taken over")
            metadata = {
                "resourceVersion": lease.metadata.resource_version,
                "annotations": annotations,
            }
            await self._client.patch(
                self._path, {"metadata": metadata, "spec": {"renewTime": micro_time()}}
            )
        except ApiError as error:
            if not error.transient and error.status != 409:
                raise
            return None
        return lease
