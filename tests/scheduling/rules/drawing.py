"""What the generators of worlds share."""

HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
ZONES = ("us-east1-b", "us-east1-c", "us-east1-d")
FPGA = "example.com/fpga"


class Draw:
    """Seeded choices."""

    def __init__(self, random):
        self.random = random

    def chance(self, probability):
        return self.random.random() < probability

    def of(self, *choices):
        return self.random.choice(choices)

    def sample(self, choices, *sizes):
        return self.random.sample(choices, self.of(*sizes))

    def some(self, probability, **fields):
        """Each field is kept with that probability."""
        return {key: value for key, value in fields.items() if self.chance(probability)}


def thing(kind, name, namespace=None, *, labels=None, annotations=None, **body):
    """An API object."""
    metadata = {"name": name, "labels": labels or {}, "annotations": annotations or {}}
    if namespace:
        metadata["namespace"] = namespace
    return {"kind": kind, "metadata": metadata, **body}
