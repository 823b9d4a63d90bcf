"""Which container an `Allocate` call is for. The call itself does not say.

The kubelet admits one pod at a time and checkpoints after each container. So the container is the
first one without an entry, in the one pod that is being admitted. Nothing is remembered between
calls, and neither booking order nor elapsed time ever decides. See `Allocate` in
pkg/kubelet/cm/devicemanager/manager.go of https://github.com/kubernetes/kubernetes.
"""

import asyncio
from collections.abc import Awaitable, Callable, Container, Iterable

from gpuctl.agent.deviceplugin.checkpoint import Key
from gpuctl.agent.tenants import gpu_containers
from gpuctl.errors import RunError
from gpuctl.objects.pods import Pod

Reread = Callable[[Pod], Awaitable[Pod | None]]
"""The API server's present copy of a pod; None if it is gone or terminal."""


def next_container(pod: Pod, served: Container[Key]) -> tuple[str, int] | None:
    """The name and number of cards of the pod's first GPU container that has no entry."""
    waiting = (
        (name, count) for _, name, count in gpu_containers(pod) if (pod.uid, name) not in served
    )
    return next(waiting, None)


async def identify(
    pods: Iterable[Pod], served: Container[Key], count: int, reread: Reread
) -> tuple[Pod, str]:
    """The pod and container being admitted. Raises `RunError` unless exactly one matches."""
    candidates = [pod for pod in pods if not pod.terminal and next_container(pod, served)]
    if len(candidates) > 1:
        candidates = list(filter(None, await asyncio.gather(*map(reread, candidates))))
    if len(candidates) > 1:
        candidates = [pod for pod in candidates if not pod.status.start_time]
    if len(candidates) != 1:
        which = ", ".join(sorted(pod.key for pod in candidates)) or "none"
        raise RunError(f"the agent cannot tell which pod the kubelet is admitting ({which})")
    (pod,) = candidates
    name, wanted = next_container(pod, served) or ("", 0)
    if wanted != count:
        raise RunError(f"the kubelet asks for {count} GPUs, but {name} of {pod.key} has {wanted}")
    return pod, name
