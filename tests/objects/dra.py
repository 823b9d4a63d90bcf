"""DRA's objects, as NVIDIA's driver publishes them and as people claim them."""

from tests.inputs.written import made, node, pod

API, DRIVER = "resource.k8s.io/v1", "gpu.nvidia.com"
ATTRIBUTE, CAPACITY = f"device.attributes['{DRIVER}']", f"device.capacity['{DRIVER}']"
L4, A40 = 23034, 46068


def card(index, size_mib=L4, sharing=None, **more):
    """`sharing` is the driver's `--consumable-shares`: a number, `memory` or `unlimited`.

    https://github.com/kubernetes-sigs/dra-driver-nvidia-gpu/blob/main/cmd/gpu-kubelet-plugin/consumable_shares.go
    """
    size = f"{size_mib}Mi"
    capacity = {"memory": {"value": size}}
    if sharing:
        default, least = (size, "1Mi") if sharing == "memory" else ("0", "0")
        bounds = {"min": least, "max": size, "step": "1Mi"}
        capacity["memory"]["requestPolicy"] = {"default": default, "validRange": bounds}
    if isinstance(sharing, int):
        policy = {"default": "1", "validRange": {"min": "1", "max": str(sharing), "step": "1"}}
        capacity["shares"] = {"value": str(sharing), "requestPolicy": policy}
    attributes = {
        "type": {"string": "gpu"},
        "index": {"int": index},
        "productName": {"string": "NVIDIA L4" if size_mib == L4 else "NVIDIA A40"},
        "uuid": {"string": f"GPU-9482f22f-1683-5ca2-ab18-34c5674b{size_mib + index}"},
        "driverVersion": {"version": "570.10.1"},
    }
    device = {"name": f"gpu-{index}", "attributes": attributes, "capacity": capacity}
    return device | {"allowMultipleAllocations": bool(sharing)} | more


def served(*devices, name="n", **class_spec):
    """A node with these devices, and the driver's class."""
    spec = {"driver": DRIVER, "nodeName": name, "pool": {"name": name}, "devices": list(devices)}
    selectors = [{"cel": {"expression": f"device.driver == '{DRIVER}'"}}]
    return [
        node(name=name),
        made(API, "ResourceSlice", f"{name}-gpus", spec),
        made(API, "DeviceClass", DRIVER, {"selectors": selectors, **class_spec}),
    ]


def claim(name, expression=None, *, takes=None, **more):
    exactly = {"deviceClassName": DRIVER, "capacity": {"requests": takes or {}}, **more}
    if expression:
        exactly["selectors"] = [{"cel": {"expression": expression}}]
    requests = [{"name": "r", "exactly": exactly}]
    return made(API, "ResourceClaim", name, {"devices": {"requests": requests}})


def claiming(name, claim_name=None, **spec):
    return pod(
        name, resourceClaims=[{"name": "g", "resourceClaimName": claim_name or name}], **spec
    )


def waiting(name, expression=None, **request):
    """A pod, with a claim of its own."""
    return [claim(name, expression, **request), claiming(name)]


def running(name, device="gpu-0", **consumed):
    result = {"request": "r", "driver": DRIVER, "pool": "n", "device": device}
    if consumed:
        result |= {"shareID": name, "consumedCapacity": consumed}
    status = {"allocation": {"devices": {"results": [result]}}}
    return [claim(name) | {"status": status}, claiming(name, nodeName="n")]
