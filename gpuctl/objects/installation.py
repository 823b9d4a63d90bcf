"""The names on which the manifests and the programs that they run agree."""

from gpuctl.objects import names

SERVICE = "gpuctl"
WEBHOOKS = "gpuctl"
"""The MutatingWebhookConfiguration."""
ADMIT_PATH, TRANSLATE_PATH, HIDE_PATH = "/admit", "/translate", "/hide"

USAGE_GROUP, USAGE_VERSION = f"usage.{names.GROUP}", "v1alpha1"
USAGE_API_SERVICE = f"{USAGE_VERSION}.{USAGE_GROUP}"

ENABLED_LABEL = f"{names.PREFIX}enabled"
"""`true` on a Node: run the agent here."""
TRANSLATE_LABEL = f"{names.PREFIX}translate"
"""`true` on a Namespace: rewrite pods that were written for other GPU systems."""
SEE_GPUS_LABEL = f"{names.PREFIX}see-gpus"
"""`true` on a Namespace: do not hide the cards from containers that ask for none."""


def labels_of(component: str) -> dict[str, str]:
    return {"app.kubernetes.io/name": "gpuctl", "app.kubernetes.io/component": component}


AGENT_LABELS = labels_of("agent")
