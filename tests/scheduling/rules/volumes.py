"""Seeded storage: classes, drivers, volumes, claims in every state, and the pods' use of them."""

import itertools

from tests.scheduling.rules.drawing import HOST, ZONE, ZONES, thing

OLD_ZONE = "failure-domain.beta.kubernetes.io/zone"
DRIVER_ZONES = ("topology.ebs.csi.aws.com/zone", "topology.gke.io/zone")
_DISK, _POOL, _EBS = "disk.example.com", "pool.example.com", "ebs.csi.aws.com"
_BOUND = {"pv.kubernetes.io/bind-completed": "yes"}
_WAITS = "WaitForFirstConsumer"
_WAITING_CLASSES = ("standard", "zonal", "pooled", "local", "local", "in-tree")


def _class(name, provisioner, mode=_WAITS, **more):
    return thing("StorageClass", name, provisioner=provisioner, volumeBindingMode=mode, **more)


DEFAULT_CLASS = _class(
    "standard", _DISK, annotations={"storageclass.kubernetes.io/is-default-class": "true"}
)


class Storage:
    """Call `objects` before any pod is given volumes."""

    def __init__(self, draw, namespaces, nodes):
        self.draw, self.namespaces, self.nodes = draw, namespaces, nodes
        self._bound = {name: [] for name in namespaces}
        self._all = {name: [] for name in namespaces}
        self._not_for_settlers = set()
        # Between free volumes of one size, kube-scheduler chooses at random.
        self._sizes_mib = itertools.count(1)

    def objects(self):
        draw = self.draw
        zones = [{"matchLabelExpressions": [{"key": ZONE, "values": draw.sample(ZONES, 1, 2)}]}]
        made = [
            _class("zonal", _DISK, allowedTopologies=zones),
            _class("pooled", _POOL),
            _class("local", "kubernetes.io/no-provisioner"),
            _class("in-tree", "kubernetes.io/aws-ebs"),
            _class("immediate", _DISK, "Immediate"),
            thing("CSIDriver", _POOL, spec={"storageCapacity": draw.chance(0.85)}),
            *map(self._capacity, ZONES),
            *(self._csi_node(name) for name in self.nodes if draw.chance(0.85)),
            *(self._free(f"free-{number}") for number in range(7)),
        ]
        for number in range(24):
            made += self._claim(f"claim-{number}", draw.of(*self.namespaces, self.namespaces[0]))
        return made

    def _capacity(self, zone):
        draw = self.draw
        body = {"storageClassName": "pooled", "capacity": draw.of("1Gi", "3Gi", "9Gi")}
        body |= draw.some(0.3, maximumVolumeSize=draw.of("1Gi", "4Gi"))
        body |= draw.some(0.9, nodeTopology={"matchLabels": draw.of(*[{ZONE: zone}] * 9, {})})
        return thing("CSIStorageCapacity", zone, self.namespaces[0], **body)

    def _csi_node(self, name):
        draw = self.draw
        drivers = [
            {"name": driver, "nodeID": name, "topologyKeys": [ZONE]}
            | draw.some(0.8, allocatable={"count": draw.of(0, 1, 1, 2, 2, 3)})
            for driver in (_DISK, _POOL, _EBS, "pd.csi.storage.gke.io")
            if draw.chance(0.85)
        ]
        plugins = "kubernetes.io/aws-ebs,kubernetes.io/gce-pd"  # as every kubelet writes
        migrated = {"storage.alpha.kubernetes.io/migrated-plugins": plugins}
        return thing("CSINode", name, annotations=migrated, spec={"drivers": drivers})

    def _affinity(self, *keys):
        draw, terms = self.draw, []
        for _ in range(draw.of(1, 1, 2)):
            key = draw.of(*keys)
            values = draw.sample(self.nodes if key == HOST else ZONES, 1, 2)
            terms.append({"matchExpressions": [{"key": key, "operator": "In", "values": values}]})
        return {"required": {"nodeSelectorTerms": terms}}

    def _volume(self, name, class_name, phase, **spec):
        draw = self.draw
        size_mib = draw.of(1024, 2048, 4096, 4096) + next(self._sizes_mib)
        spec = {
            "capacity": {"storage": f"{size_mib}Mi"},
            "accessModes": ["ReadWriteOnce", *draw.sample(["ReadWriteMany"], 0, 1)],
            "storageClassName": class_name,
            "csi": {"driver": _DISK, "volumeHandle": name},
        } | spec
        return thing("PersistentVolume", name, spec=spec, status={"phase": phase})

    def _free(self, name):
        draw = self.draw
        phase = draw.of(*["Available"] * 9, "Failed")
        more = draw.some(0.95, nodeAffinity=self._affinity(HOST, HOST, ZONE))
        more |= draw.some(0.12, volumeMode="Block", volumeAttributesClassName="gold")
        volume = self._volume(name, draw.of(*["local"] * 4, "zonal"), phase, **more)
        volume["metadata"]["labels"] = draw.some(0.5, speed="fast")
        return volume

    def _claim_spec(self, class_name):
        draw = self.draw
        modes = ["ReadWriteOnce"] * 3 + ["ReadWriteMany"] * (class_name == "local")
        spec = {
            "accessModes": [draw.of(*modes)],
            "resources": {"requests": {"storage": draw.of("1Gi", "1Gi", "2Gi", "4Gi")}},
        }
        if class_name == "local":
            spec |= draw.some(0.15, volumeMode="Block", selector={"matchLabels": {"speed": "fast"}})
        return spec | ({} if class_name == "standard" else {"storageClassName": class_name})

    def _claim(self, name, namespace):
        draw = self.draw
        self._all[namespace].append(name)
        state = draw.of(
            *["bound"] * 12, *["waiting"] * 7, "selected", "reserved", "stuck", "broken"
        )
        if state in ("bound", "broken"):
            return self._bound_claim(name, namespace, broken=state == "broken")
        classes = ("immediate", "absent", "") if state == "stuck" else _WAITING_CLASSES
        class_name = draw.of(*classes)
        claim = thing("PersistentVolumeClaim", name, namespace, spec=self._claim_spec(class_name))
        if class_name == "zonal" or (state == "reserved" and class_name != "local"):
            # Once a pod has been matched with a volume, the controller binds the claim to it. The
            # referee runs no controller, so kube-scheduler would offer later pods a new volume.
            self._not_for_settlers.add(name)
        if state == "selected":
            selected = {"volume.kubernetes.io/selected-node": draw.of(*self.nodes)}
            claim["metadata"]["annotations"] = selected
        if state != "reserved":
            return [claim]
        more = {"claimRef": {"namespace": namespace, "name": name}}
        more["nodeAffinity"] = self._affinity(HOST, ZONE)
        return [claim, self._volume(f"of-{name}", class_name, "Available", **more)]

    def _bound_claim(self, name, namespace, broken):
        draw, volume_name = self.draw, f"of-{name}"
        self._bound[namespace].append(name)
        reference = {"namespace": namespace, "name": name}
        volume = self._volume(volume_name, "standard", "Bound", claimRef=reference)
        volume["spec"] |= draw.some(0.5, nodeAffinity=self._affinity(ZONE, ZONE, HOST, OLD_ZONE))
        if draw.chance(0.3):
            zones = "__".join(draw.sample(ZONES, 1, 2))
            volume["metadata"]["labels"] = {draw.of(ZONE, OLD_ZONE): zones}
        if in_tree := draw.chance(0.2):
            del volume["spec"]["csi"]
            volume["spec"] |= draw.of(self._ebs(), {"gcePersistentDisk": {"pdName": name}})
        spec = self._claim_spec("standard") | {"volumeName": volume_name}
        spec |= draw.some(0.15, accessModes=["ReadWriteOncePod"])
        claim = thing("PersistentVolumeClaim", name, namespace, annotations=_BOUND, spec=spec)
        claim["status"] = {"phase": "Bound"}
        match draw.of("no volume", "lost", "deleted", "half bound") if broken else None:
            case "no volume":
                return [claim]
            case "lost":
                claim["status"] = {"phase": "Lost"}
            case "deleted":
                claim["metadata"]["finalizers"] = ["kubernetes.io/pvc-protection"]
                claim["later"] = {"deleted": True}
            case "half bound":
                claim["metadata"]["annotations"], claim["status"] = {}, {}
        if in_tree or draw.chance(0.6):
            return [claim, volume]
        source = {"persistentVolumeName": volume_name}
        attached = {"attacher": _DISK, "nodeName": draw.of(*self.nodes), "source": source}
        return [claim, volume, thing("VolumeAttachment", volume_name, spec=attached)]

    def _ebs(self):
        return {"awsElasticBlockStore": {"volumeID": f"vol-{self.draw.of(1, 2, 3)}"}}

    def _inline(self):
        shared = {"readOnly": self.draw.chance(0.5)}
        target = {"targetPortal": "192.0.2.1", "iqn": "iqn.2001-04.com.example:disk", "lun": 0}
        return self.draw.of(
            self._ebs(),
            self._ebs(),
            {"gcePersistentDisk": {"pdName": "disk"} | shared},
            {"iscsi": target | shared},
            {"rbd": {"monitors": self.draw.sample(["m1", "m2"], 1, 2), "image": "disk"} | shared},
            {"emptyDir": {}},
        )

    def _add(self, pod, claims, sources):
        sources += [{"persistentVolumeClaim": {"claimName": name}} for name in claims]
        pod["spec"]["volumes"] = [{"name": f"v{i}"} | each for i, each in enumerate(sources)]

    def _claims(self, names):
        return self.draw.sample(names, *(min(size, len(names)) for size in (1, 1, 2)))

    def add_held(self, pod):
        """Volumes for a pod that is bound."""
        claims = self._claims(self._bound[pod["metadata"]["namespace"]])
        self._add(pod, claims, [self._inline()] if self.draw.chance(0.5) else [])

    def add_wanted(self, pod):
        """Volumes for a pod that waits."""
        draw, sources, namespace = self.draw, [], pod["metadata"]["namespace"]
        settles = pod["spec"].get("priorityClassName", "").startswith("turn-")
        match draw.of(*["claims"] * 12, "inline", "inline", "inline", "ephemeral", "ephemeral", ""):
            case "claims":
                closed = self._not_for_settlers if settles else ()
                claims = self._claims([each for each in self._all[namespace] if each not in closed])
                if settles:  # two binds of one unbound claim race, and one of them may be undone
                    self._not_for_settlers.update(set(claims) - set(self._bound[namespace]))
            case "inline":
                claims, sources = [], [self._inline()]
            case "ephemeral":
                claims, class_name = [], draw.of(*_WAITING_CLASSES)
                for _ in range(draw.of(1, 2)):
                    template = {"spec": self._claim_spec(class_name)}
                    sources.append({"ephemeral": {"volumeClaimTemplate": template}})
            case _:
                claims = ["absent"]
        self._add(pod, claims, sources)
