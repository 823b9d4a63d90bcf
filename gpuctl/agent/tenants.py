"""The node's pods, as the agent sees them."""

import contextlib
from collections.abc import Iterator, Mapping

from gpuctl.core.model.request import Role
from gpuctl.errors import InputError
from gpuctl.objects import names
from gpuctl.objects.pods import Container, ContainerStatus, Pod
from gpuctl.objects.quantity import rounded_up


def amount(container: Container, resource: str) -> int:
    """The limit as the kubelet reads it, whatever gpuctl thinks of the request."""
    with contextlib.suppress(InputError, KeyError):
        return rounded_up(container.resources.limits[resource])
    return 0


def gpu_containers(pod: Pod) -> Iterator[tuple[Role, str, int]]:
    """Role, name and number of cards, in the order in which the kubelet asks for them."""
    for role, container in pod.containers():
        if count := amount(container, names.GPU):
            yield role, container.name, count


def status_of(pod: Pod, container: str) -> ContainerStatus:
    statuses = (*pod.status.init_container_statuses, *pod.status.container_statuses)
    return next((each for each in statuses if each.name == container), ContainerStatus())


def live(pods: Mapping[str, Pod]) -> list[Pod]:
    return [pod for pod in pods.values() if not pod.terminal]
