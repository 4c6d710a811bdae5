"""Neuron devices under DRA, with the names and attributes of AWS's driver."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from hami_plugin.errors import Refusal, TemporaryConflict
from hami_plugin.model.allocation import Share
from hami_plugin.model.devices import Device, Resource, UnitKind
from hami_plugin.model.pods import Json
from hami_plugin.text import excerpt
from hami_plugin.vendors.dra import CORES, Attributes, Capacity, DraProfile, NodeFacts

_NETWORK_LABEL = "topology.k8s.aws/network-node-layer-"


class NeuronCores(DraProfile):
    """Publishes devices that claims take whole or by single cores, which never fragment a device."""

    def device_name(self, device: Device, number: int) -> str | None:
        return f"neurondevice{number}"

    def attributes(self, device: Device, around: NodeFacts) -> Attributes:
        index = device.index
        return {
            "resourceType": "neuron_device",
            "uuid": device.id,
            "deviceId": index,
            "instanceType": around.labels.get("node.kubernetes.io/instance-type", device.model),
            "neuronDriverVersion": around.driver_version,
            "topology_x": index % 4,
            "topology_y": index // 4,
            "topology4_id": index // 4,
            "topology8_id": index // 8,
            **{f"resource.aws.com/devicegroup{size}_id": f"{size}-{index // size}" for size in (1, 4, 8, 16)},
            **{f"networkNodeLayer{layer}": around.labels.get(f"{_NETWORK_LABEL}{layer}", "") for layer in (1, 2, 3)},
        }

    def capacities(self, device: Device) -> dict[str, Capacity]:
        return {CORES: Capacity(device.offered_cores, sorted({1, device.offered_cores}))}

    def share(self, device: Device, consumed: Mapping[str, int], taken: frozenset[int]) -> Share:
        cores = range(device.offered_cores)
        if consumed.get(CORES) != 1:
            return Share(device.id, cores=(1 << len(cores)) - 1, slots=frozenset(cores))
        for core in (core for core in cores if core not in taken):
            return Share(device.id, cores=1 << core, slots=frozenset([core]))
        raise TemporaryConflict(f"all {len(cores)} cores of {device.id} are held")

    def vetting_terms(self, resource: Resource, shares: Sequence[Share]) -> tuple[Resource, int]:
        if all(len(share.slots) == resource.devices[0].offered_cores for share in shares):
            return replace(resource, unit_kind=UnitKind.DEVICE), len(shares)
        if len(shares) > 1:
            raise Refusal(
                "one container gets several single cores, which may not be consecutive; ask for one core, or "
                "for whole devices"
            )
        return replace(resource, unit_kind=UnitKind.CORE), 1

    def honours(self, parameters: Json, devices: Sequence[Device]) -> bool:
        if parameters.get("kind") != "NeuronConfig":
            return False
        actual = devices[0].traits["logical_config"]
        if (wanted := str(parameters.get("logicalNeuronCore", actual))) != actual:
            raise Refusal(
                f"it asks for logicalNeuronCore {excerpt(wanted)}, and this node has {actual}, which no claim can "
                "change; remove the parameter, or select another node"
            )
        return True


PROFILES = (
    NeuronCores(
        "neuron",
        "neuron.aws.com",
        "neuron.aws.com",
        kind_attribute="resourceType",
        plugin_resources=("aws.amazon.com/neuron*",),
        by_core=True,
    ),
)
