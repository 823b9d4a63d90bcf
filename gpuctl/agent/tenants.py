"""The node's pods, as the agent sees them."""

import contextlib
from collections.abc import Iterator, Mapping

from msgspec import Struct

from gpuctl.core.model.request import Role
from gpuctl.errors import InputError
from gpuctl.objects import names
from gpuctl.objects.pods import Container, ContainerStatus, Pod
from gpuctl.objects.quantity import rounded_up


class Owner(Struct, frozen=True):
    """The object for whose life devices are prepared. `slices.json` stores it."""

    namespace: str
    name: str
    uid: str

    @classmethod
    def of(cls, pod: Pod) -> "Owner":
        return cls(pod.namespace, pod.metadata.name, pod.uid)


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
    """The container's status, which is empty until the kubelet has written one."""
    statuses = (*pod.status.init_container_statuses, *pod.status.container_statuses)
    return next((each for each in statuses if each.name == container), ContainerStatus())


def live(pods: Mapping[str, Pod]) -> list[Pod]:
    """Those that may still hold something."""
    return [pod for pod in pods.values() if not pod.terminal]


def with_gpus(pods: Mapping[str, Pod]) -> list[Pod]:
    """The live ones that ask for a card."""
    return [pod for pod in live(pods) if any(gpu_containers(pod))]
