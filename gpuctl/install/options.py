"""What may differ between two installations."""

import re
from dataclasses import dataclass, field

from gpuctl.errors import InputError
from gpuctl.objects import names
from gpuctl.objects.installation import labels_of
from gpuctl.objects.meta import Json
from gpuctl.text import quoted

OLDEST_MINOR = 31  # the first whose custom resources can be selected by field


@dataclass(frozen=True)
class Options:
    image: str
    namespace: str = names.NAMESPACE
    kubernetes_version: str = "1.34.3"
    scheduler_image: str = ""
    runtime_class: str = ""
    tls_secret: str = ""
    """A Secret that the operator supplies. Without one, gpuctl keeps its own."""
    hide_gpus: bool = False
    settings: Json = field(default_factory=dict)
    """The settings that differ from their defaults."""

    def __post_init__(self) -> None:
        if self.release[0] < OLDEST_MINOR:
            raise InputError(
                f"--kubernetes-version is {self.kubernetes_version}; "
                f"gpuctl needs 1.{OLDEST_MINOR} or later"
            )
        if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", self.namespace):
            raise InputError(
                f"--namespace is {quoted(self.namespace)}; use lower-case letters, digits and -"
            )
        if not re.fullmatch(r"\S+", self.image):
            raise InputError(f"--image is {quoted(self.image)}; write REPOSITORY:TAG")

    @property
    def release(self) -> tuple[int, int]:
        """Minor and patch. A cloud's suffix, as in ``v1.33.5-gke.1``, is dropped."""
        found = re.fullmatch(
            r"v?1\.([0-9]{1,3})(?:\.([0-9]{1,3}))?([-+].*)?", self.kubernetes_version
        )
        if found is None:
            raise InputError(
                f"--kubernetes-version is {quoted(self.kubernetes_version)}; write such as 1.34.3"
            )
        return int(found[1]), int(found[2] or 0)

    def user(self, component: str) -> str:
        return f"system:serviceaccount:{self.namespace}:gpuctl-{component}"


def resource(
    kind: str, name: str, component: str, namespace: str | None = None, **body: object
) -> Json:
    """`kind` has the API version before it, as in ``apps/v1/Deployment``."""
    api_version, _, kind = kind.rpartition("/")
    metadata = {"name": name, **({"namespace": namespace} if namespace else {})}
    return {
        "apiVersion": api_version,
        "kind": kind,
        "metadata": metadata | {"labels": labels_of(component)},
        **body,
    }
