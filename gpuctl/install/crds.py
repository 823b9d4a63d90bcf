"""The CustomResourceDefinitions of GpuNode, GpuPod and GpuQueue."""

from gpuctl.objects import gpuqueues, names
from gpuctl.objects.installation import labels_of
from gpuctl.objects.meta import Json


def crds() -> list[Json]:
    return [_gpunodes(), _gpupods(), _gpuqueues()]


def _object(description: str, *required: str, **properties: Json) -> Json:
    # Unknown fields are kept: during an upgrade, agents may be newer than the definition.
    schema: Json = {"type": "object", "description": description, "properties": properties}
    schema |= {"required": list(required)} if required else {}
    return schema | {"x-kubernetes-preserve-unknown-fields": True}


def _field(kind: str, description: str) -> Json:
    return {"type": kind, "description": description}


def _amount(description: str) -> Json:
    return _field("integer", description) | {"minimum": 0}


def _list(description: str, items: Json) -> Json:
    return _field("array", description) | {"items": items}


def _column(name: str, path: str, kind: str = "string", *, wide: bool = False) -> Json:
    return {"name": name, "type": kind, "jsonPath": path} | ({"priority": 1} if wide else {})


def _definition(kind: str, scope: str, schema: Json, columns: list[Json]) -> Json:
    plural = f"{kind.lower()}s"
    version = {
        "name": names.API_VERSION.removeprefix(names.PREFIX),
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            *columns,
            _column("Age", ".metadata.creationTimestamp", "date"),
        ],
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{names.GROUP}",
            "labels": labels_of("definitions"),
            # Deleting a definition deletes its objects, and so every queue and cordon.
            "annotations": {"helm.sh/resource-policy": "keep"},
        },
        "spec": {
            "group": names.GROUP,
            "scope": scope,
            "names": {"kind": kind, "plural": plural, "singular": kind.lower()},
            "versions": [version],
        },
    }


def _slice() -> Json:
    return _object(
        "A MIG slice.",
        profile=_field("string", "Its profile, such as 1g.10gb."),
        start=_amount("Its first memory slice."),
        size=_amount("How many memory slices it takes."),
    )


def _card() -> Json:
    profile = _object(
        "A MIG profile that the card offers.",
        name=_field("string", "Such as 1g.10gb."),
        memoryMiB=_amount("Memory of one slice."),
        computeSlices=_amount("Compute slices that it takes."),
        size=_amount("Memory slices that it takes."),
        starts=_list("Where it may start.", {"type": "integer"}),
        max=_amount("The most that one card can hold."),
    )
    return _object(
        "One physical card.",
        *("uuid", "index", "model", "memoryMiB", "healthy"),
        uuid=_field("string", "The driver's name for the card."),
        index=_amount("Its number in nvidia-smi."),
        model=_field("string", "Its product name."),
        memoryMiB=_amount("Usable memory, after the driver's reserve."),
        reservedMiB=_amount("The driver's reserve."),
        foreignMemoryMiB=_amount("Memory held by processes that gpuctl did not place."),
        idleMemoryMiB=_amount("Memory that no compute process holds, such as a desktop's."),
        wholeOnly=_field("boolean", "Its compute mode admits one process, so it is not shared."),
        healthy=_field("boolean", "Whether it may take new pods."),
        fault=_field("string", "Why it is not healthy."),
        fatalSince=_field("string", "When it had a fault that only a reset or a reboot mends."),
        numaNode=_field("integer", "The NUMA node that it is attached to."),
        slots=_amount("The most tenants that it may have."),
        enforcement=_field("string", "How memory limits are really enforced on it."),
        mig=_object(
            "Present on a card in MIG mode, which serves slices only.",
            profiles=_list("What it can be cut into.", profile),
            occupied=_list("Slices that no record accounts for.", _slice()),
        ),
    )


def _condition() -> Json:
    return _object(
        "One condition.",
        *("type", "status"),
        type=_field("string", "Such as Ready."),
        status=_field("string", "True, False or Unknown."),
        reason=_field("string", "The cause, in one word."),
        message=_field("string", "The cause, in prose."),
    )


def _gpunodes() -> Json:
    schema = _object(
        "The cards of the Node that has the same name.",
        spec=_object(
            "What the operator decides.",
            disabledDevices=_list("UUIDs of cards that are out of service.", {"type": "string"}),
            nodeCordon=_object(
                "Present while the whole node is cordoned.",
                reason=_field("string", "The operator's reason."),
                devices=_list(
                    "The disabledDevices with no cordon of their own.", {"type": "string"}
                ),
            ),
            clearedFaults=_field("object", "By UUID, the fatalSince of a fault to be forgotten.")
            | {"additionalProperties": {"type": "string"}},
        ),
        status=_object(
            "What the agent and the controller observe.",
            conditions=_list("The controller alone writes Ready.", _condition()),
            devices=_list("The cards.", _card()),
            delivery=_field(
                "string",
                "How containers get their devices: cdi, variable, volume-mounts, driver-folder, "
                "or none, with which no card is offered.",
            ),
            deliveryMessage=_field("string", "Why that route, and what to mend."),
            handOff=_field("string", "How the kubelet reaches the agent: device-plugin or dra."),
            switchingTo=_field("string", "The hand-off for which the cards are withheld."),
            handOffRefusal=_field("string", "Why it does not take the one that is asked for."),
            hasTenants=_field("boolean", "Whether any pod on the node asks for a card."),
            ownSlices=_amount("MIG slices that gpuctl has made and not yet destroyed."),
            links=_list(
                "By position in devices, in the words of `nvidia-smi topo -m`.",
                {"type": "array", "items": {"type": "string"}},
            ),
        ),
    )
    ready = '.status.conditions[?(@.type=="Ready")]'
    columns = [
        _column("Ready", f"{ready}.status"),
        _column("Model", ".status.devices[0].model"),
        _column("MiB", ".status.devices[0].memoryMiB", "integer"),
        _column("Delivery", ".status.delivery"),
        _column("Hand-off", ".status.handOff"),
        _column("Fault", ".status.devices[?(@.healthy==false)].fault"),
        _column("Reason", f"{ready}.reason", wide=True),
        _column("Cordoned", ".spec.disabledDevices", wide=True),
    ]
    return _definition("GpuNode", "Cluster", schema, columns)


def _gpupods() -> Json:
    device = _object(
        "A share of a card, or a slice.",
        uuid=_field("string", "The card."),
        memoryMiB=_amount("Memory booked."),
        compute=_amount("Percent of the card booked."),
        mig=_slice(),
        migUUID=_field("string", "The driver's name for the slice."),
        enforcement=_field(
            "string", "What holds it to its memory: mig, cgroup, library or watchdog."
        ),
        usedMemoryMiB=_amount("Memory in use."),
        utilization=_amount("Percent of the card's time in use."),
    )
    container = _object(
        "A container that was handed cards.",
        name=_field("string", "Its name."),
        containerID=_field("string", "Its present run."),
        devices=_list("What it holds.", device),
    )
    schema = _object(
        "What the containers of the Pod that has the same name really hold.",
        spec=_object(
            "Which pod this is.",
            podUID=_field("string", "The pod's UID."),
            nodeName=_field("string", "Its node."),
        ),
        status=_object(
            "What the agent observes.",
            state=_field("string", "Waiting, Holding, Refused or Unserved."),
            message=_field("string", "Why it is Refused or Unserved, or still Waiting."),
            retry=_field("boolean", "Asks the controller to have the kubelet try the pod again."),
            eviction=_object(
                "Asks the controller to evict the pod.",
                reason=_field("string", "Overuse or CardFault."),
                message=_field("string", "What the agent has seen."),
            ),
            idleSince=_field("string", "When it last used a card, if that is over a minute ago.")
            | {"format": "date-time"},
            containers=_list("Init containers first.", container),
        ),
    )
    first = ".status.containers[-1:].devices[0]"
    columns = [
        _column("Node", ".spec.nodeName"),
        _column("State", ".status.state"),
        _column("Booked MiB", f"{first}.memoryMiB", "integer"),
        _column("Used MiB", f"{first}.usedMemoryMiB", "integer"),
        _column("Compute", f"{first}.compute", "integer"),
        _column("Enforcement", f"{first}.enforcement"),
        _column("Idle for", ".status.idleSince", "date"),
        _column("GPU", f"{first}.uuid", wide=True),
        _column("Message", ".status.message", wide=True),
    ]
    definition = _definition("GpuPod", "Namespaced", schema, columns)
    # Each agent watches only its own node's.
    definition["spec"]["versions"][0]["selectableFields"] = [{"jsonPath": ".spec.nodeName"}]
    return definition


def _gpuqueues() -> Json:
    def cards(description: str) -> Json:
        return _field("number", description) | {"minimum": 0, "maximum": gpuqueues.MAX_CARDS}

    def strict(schema: Json, *rules: tuple[str, str]) -> Json:
        """People write these fields, and kubectl refuses a misspelt one only if it is pruned."""
        del schema["x-kubernetes-preserve-unknown-fields"]
        checks = [{"rule": rule, "message": message} for rule, message in rules]
        return schema | {"x-kubernetes-validations": checks}

    model = _field("string", "Such as H100. Without it: all cards that no other entry covers.")
    quota = strict(
        _object(
            "A guarantee and a limit, in cards.",
            model=model | {"maxLength": 100, "pattern": "^[^,]*[A-Za-z0-9][^,]*$"},
            guaranteed=cards("What it can take back from borrowers. The default is 0."),
            limit=cards("The most that it may use. The default is whatever is idle."),
        ),
        (
            "!has(self.limit) || !has(self.guaranteed) || self.limit >= self.guaranteed",
            "the limit is below the guarantee; raise the limit or lower `guaranteed`",
        ),
    )
    name = {"type": "string", "maxLength": 63, "pattern": gpuqueues.NAMESPACE_PATTERN}
    users = _object(
        "The values of a pod label take equal turns.",
        "label",
        label=_field("string", "Such as hub.jupyter.org/username.")
        | {"maxLength": 317, "pattern": gpuqueues.LABEL_KEY_PATTERN},
        limit=cards("The most that each may use."),
    )
    idle = _object(
        "What becomes of its pods that do not use their cards.",
        "afterSeconds",
        afterSeconds=_field("integer", "For how long a pod may be idle before it is warned.")
        | {"minimum": 1, "maximum": gpuqueues.MAX_RUNTIME_S},
        action=_field("string", "With Reclaim it then gives way to whoever waits. Default Warn.")
        | {"enum": [gpuqueues.RECLAIM, gpuqueues.WARN]},
    )
    del users["x-kubernetes-preserve-unknown-fields"], idle["x-kubernetes-preserve-unknown-fields"]
    same = "(has(a.model) ? a.model : '') == (has(b.model) ? b.model : '')"
    spec = strict(
        _object(
            "What the team may use.",
            namespaces=_list("The team's. Each may be in one queue only. A parent has none.", name)
            | {"maxItems": gpuqueues.MAX_NAMESPACES},
            parent=_field("string", "The GpuQueue whose guarantee and limit include this one's.")
            | {"maxLength": 253},
            weight=_field("integer", "Its part of the idle cards, beside its siblings. Default 1.")
            | {"minimum": 1, "maximum": gpuqueues.MAX_WEIGHT},
            reclaim=_field("string", "How far it evicts borrowers. The default is Guarantee.")
            | {"enum": [gpuqueues.GUARANTEE, gpuqueues.FAIR_SHARE]},
            users=users,
            idle=idle,
            minRuntimeSeconds=_amount("How long its pods run before they can be reclaimed.")
            | {"maximum": gpuqueues.MAX_RUNTIME_S},
            quotas=_list("One entry for each model.", quota) | {"maxItems": gpuqueues.MAX_QUOTAS},
        ),
        (
            f"!has(self.quotas) || self.quotas.all(a, self.quotas.exists_one(b, {same}))",
            "two entries of quotas have the same model, or both have none; keep one",
        ),
    )
    figures = {
        "guaranteed": _field("number", "Cards that it is guaranteed."),
        "used": _field("number", "Cards that its bound pods hold."),
        "borrowed": _field("number", "Of those, the cards beyond its guarantee."),
        "waiting": _field("number", "Cards that its waiting pods ask for."),
    }
    fair_share = _field("number", "Cards that it would hold if all went on asking as they do.")
    line = _object("One entry of spec.quotas.", model=model, limit=cards("Its limit."), **figures)
    status = _object(
        "What `gpuctl serve` observes.",
        **figures,
        fairShare=fair_share,
        history=_object("Its decayed past use, for the fair order after a failover."),
        waitingPods=_amount("Its GPU pods that have no node."),
        quotas=_list("The same figures by model.", line),
        warning=_field("string", "The message of a condition that is False."),
        conditions=_list(
            "Accepted: it is in force. Covered: its cards exist. Honoured: nothing blocks them.",
            _condition(),
        ),
    )
    schema = _object("A team's guarantee and limit.", "spec", spec=spec, status=status)
    columns = [_column(key.capitalize(), f".status.{key}", "number") for key in figures]
    columns.append(_column("Fair share", ".status.fairShare", "number"))
    columns += [_column("Parent", ".spec.parent"), _column("Weight", ".spec.weight", "integer")]
    return _definition(
        "GpuQueue", "Cluster", schema, [*columns, _column("Warning", ".status.warning")]
    )
