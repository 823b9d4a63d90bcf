"""The controller that makes a pod's ResourceClaim from its template, and notes that in the pod.

https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/controller/resourceclaim/controller.go
"""

import asyncio

from gpuctl.kube import paths
from tests.simulation.api_server import pod_path


async def make_claim(api, pod):
    metadata, (entry,) = pod["metadata"], pod["spec"]["resourceClaims"]
    namespace, name = metadata["namespace"], f"{metadata['uid']}-{entry['name']}"
    await asyncio.sleep(0.05)
    while namespace in api.refused_claims:
        await asyncio.sleep(30)
    if api.objects.get(pod_path(pod), {}).get("metadata", {}).get("uid") != metadata["uid"]:
        return
    template = api.objects[paths.claim_templates(namespace, entry["resourceClaimTemplateName"])]
    owner = {"kind": "Pod", "name": metadata["name"], "uid": metadata["uid"], "controller": True}
    claim = {"metadata": {"name": name, "ownerReferences": [owner]}, **template["spec"]}
    api.store(paths.resource_claims(namespace), claim)
    made = [{"name": entry["name"], "resourceClaimName": name}]
    api.change(pod_path(pod), {"status": {"resourceClaimStatuses": made}})
