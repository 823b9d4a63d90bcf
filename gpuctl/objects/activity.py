"""The little of a GpuPod that the scheduler reads, which is cheap to decode for every pod."""

from msgspec import field

from gpuctl.objects.meta import Object, Wire


class _Spec(Wire):
    pod_uid: str = field(default="", name="podUID")


class _Status(Wire):
    idle_since: str | None = None


class Activity(Object):
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)
