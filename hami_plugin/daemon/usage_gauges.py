"""Gauges of each container's use, under our own names and under those of HAMi's monitors."""

from collections.abc import Iterable, Mapping, Sequence

from hami_plugin.model.devices import MIB, Device
from hami_plugin.model.usage import OutsideUse
from hami_plugin.node.usage import Reading
from hami_plugin.telemetry.metrics import Gauges, Labels
from hami_plugin.text import printable
from hami_plugin.vendors.api import Monitor

_FRACTION_HELP = (
    "Part of a device that a container holds: the larger of its parts of the memory and the cores. A whole device or a "
    "static MIG instance is 1. Containers that share one claim split it equally, so the series can be summed"
)
_LEGACY_NAMES = {
    "hami_vgpu_memory_used_bytes": "vGPU_device_memory_usage_in_bytes",
    "hami_vgpu_memory_limit_bytes": "vGPU_device_memory_limit_in_bytes",
    "hami_container_device_utilization_ratio": "Device_utilization_desc_of_container",
    "hami_container_last_kernel_elapsed_seconds": "Device_last_kernel_of_container",
    "hami_mig_device_info": "MigInfo",
    "hami_host_gpu_memory_used_bytes": "HostGPUMemoryUsage",
    "hami_host_gpu_utilization_ratio": "HostCoreUtilization",
}
_LEGACY_LABELS = {
    "namespace": "podnamespace",
    "pod": "podname",
    "container": "ctrname",
    "vdevice_index": "vdeviceid",
    "device_uuid": "deviceuuid",
    "node": "nodeid",
    "device_index": "deviceidx",
    "device_type": "devicetype",
    "gpu_instance_id": "instanceid",
    "zone": "zone",
}


def add_containers(gauges: Gauges, readings: Iterable[Reading]) -> None:
    """Adds the `hami_plugin_container_*` series. Two shares that a container has of one device are one series."""
    grouped: dict[tuple[str, ...], list[Reading]] = {}
    for reading in readings:
        key = reading.device.vendor, reading.device.id, reading.namespace, reading.pod, reading.container
        grouped.setdefault(key, []).append(reading)
    labels = [dict(zip(("vendor", "device", "namespace", "pod", "container"), key, strict=True)) for key in grouped]
    groups = grouped.values()
    firsts = [group[0] for group in groups]

    def add(name: str, help: str, values: Sequence[float | None]) -> None:
        gauges.add(f"hami_plugin_container_{name}", help, labels, values)

    memory = [_total([reading.memory_bytes for reading in group]) for group in groups]
    add("memory_allocated_bytes", "Memory that a container was given on a device", memory)
    cores = [sum(reading.cores for reading in group) for group in groups]
    add("cores_allocated", "Cores that a container was given on a device, in the vendor's unit", cores)
    reserved = [sum(reading.core_fraction for reading in group) for group in groups]
    add("cores_allocated_ratio", "Part of a device's cores that a container was given, from 0 to 1", reserved)
    fractions = [sum(reading.fraction for reading in group) for group in groups]
    add("device_fraction", _FRACTION_HELP, fractions)
    used = [_total([reading.use.memory_bytes for reading in group]) for group in groups]
    add("memory_used_bytes", "Memory that a container uses on a device", used)
    busy = [reading.use.busy_percent and reading.use.busy_percent / 100 for reading in firsts]
    add("cores_used_ratio", "Share of time that a container keeps a device's cores busy", busy)
    idle = [reading.idle_seconds for reading in firsts]
    add("idle_seconds", "For how long a container has not used a device", idle)


def add_outside_use(
    gauges: Gauges, uses: Sequence[OutsideUse], devices: Sequence[Device], listed: Mapping[str, bool]
) -> None:
    """Adds the series of use outside a share, and of the devices on which it can be seen."""
    for kind, name, help in (
        ("ShareExceeded", "share_exceeded", "1 while a container stays above its share of a device"),
        ("UnallocatedUse", "unallocated_use", "1 while a container uses a device that it was not given"),
    ):
        labels = [
            use.model_dump(include={"vendor", "device", "namespace", "pod", "container"})
            for use in uses
            if use.kind == kind
        ]
        gauges.add(f"hami_plugin_container_{name}", help, labels, [1] * len(labels))
    labels = [{"vendor": device.vendor, "device": device.id} for device in devices]
    help = "1 while the driver's list of processes can be read; at 0, use outside a share goes unnoticed"
    gauges.add("hami_plugin_device_processes_listed", help, labels, [listed.get(device.id) for device in devices])
    counts = {use.device: len(use.pids) for use in uses if use.kind == "HostProcess"}
    on_host = [counts.get(device.id, 0) if listed.get(device.id) and not device.parent else None for device in devices]
    gauges.add(
        "hami_plugin_device_host_processes",
        "Processes outside any pod that use the device, apart from system daemons",
        labels,
        on_host,
    )


def _total(amounts: Sequence[int | None]) -> int | None:
    known = [amount for amount in amounts if amount is not None]
    return sum(known) if known else None


def _as_legacy(labels: Labels) -> dict[str, str]:
    return {_LEGACY_LABELS[key]: value for key, value in labels.items() if key in _LEGACY_LABELS}


class UpstreamGauges:
    """Adds the series of HAMi's monitors to one scrape, for the vendors that have such a monitor."""

    def __init__(self, gauges: Gauges, monitors: Mapping[str, Monitor], legacy: bool) -> None:
        self._gauges = gauges
        self._monitors = monitors
        self._legacy = legacy

    def _add(self, name: str, help: str, labels: Sequence[Labels], values: Sequence[float | None]) -> None:
        """Adds a gauge, and with --legacy-metrics also its copy under the older name and labels."""
        self._gauges.add(name, help, labels, values)
        if self._legacy and name in _LEGACY_NAMES:
            self._gauges.add(_LEGACY_NAMES[name], help, map(_as_legacy, labels), values)

    def add_containers(self, readings: Iterable[Reading]) -> None:
        readings = [reading for reading in readings if reading.device.vendor in self._monitors]
        self._add_use([reading for reading in readings if reading.use.memory_bytes is not None])
        partitioned = [reading for reading in readings if reading.use.partition]
        labels = [{**self._container_labels(reading), **reading.use.partition} for reading in partitioned]
        self._add("hami_mig_device_info", "The MIG instance that a container has", labels, [1] * len(labels))

    def _add_use(self, readings: Sequence[Reading]) -> None:
        labels = [self._container_labels(reading) for reading in readings]
        used = [reading.use.memory_bytes for reading in readings]
        self._add("hami_vgpu_memory_used_bytes", "Memory that a container uses on a device", labels, used)
        self._add("hami_container_device_memory_bytes", "Equal to hami_vgpu_memory_used_bytes", labels, used)
        limits = [reading.memory_bytes for reading in readings]
        self._add("hami_vgpu_memory_limit_bytes", "Memory that a container may use on a device", labels, limits)
        for part in ("context", "module", "buffer"):
            amounts = [reading.use.memory_parts.get(part) for reading in readings]
            self._add(
                f"hami_vgpu_memory_{part}_bytes", f"The part of the used memory that {part}s take", labels, amounts
            )
        busy = [reading.use.busy_percent for reading in readings]
        help = "How busy a container keeps a device's cores, from 0 to 100"
        self._add("hami_container_device_utilization_ratio", help, labels, busy)
        elapsed = [int(reading.idle_seconds or 0) if reading.use.active_at else None for reading in readings]
        self._add("hami_container_last_kernel_elapsed_seconds", "Time since a container's last kernel", labels, elapsed)
        if self._legacy:
            with_parts = map(_legacy_labels_with_parts, labels, readings)
            self._gauges.add("Device_memory_desc_of_container", "Memory in use, with its parts", with_parts, used)

    def _container_labels(self, reading: Reading) -> dict[str, str]:
        labels = {
            "namespace": reading.namespace,
            "pod": reading.pod,
            "container": reading.container,
            "vdevice_index": str(reading.use.position),
            "device_uuid": reading.device.id,
        }
        if zone := self._monitors[reading.device.vendor].zone:
            labels["zone"] = zone
        return labels

    def add_devices(self, devices: Iterable[Device], node_name: str) -> None:
        devices = [device for device in devices if device.vendor in self._monitors]
        without_node = [self._device_labels(device) for device in devices]
        with_node = [labels | {"node": node_name} if "zone" in labels else labels for labels in without_node]
        used = [device.usage.memory_mib and device.usage.memory_mib * MIB for device in devices]
        self._add("hami_host_gpu_memory_used_bytes", "Memory in use on a device", with_node, used)
        busy = [device.usage.busy_percent for device in devices]
        self._add("hami_host_gpu_utilization_ratio", "How busy a device's cores are, from 0 to 100", with_node, busy)
        memory_busy = [device.memory_busy_percent for device in devices]
        help = "How busy a device's memory is, from 0 to 100"
        self._add("hami_host_gpu_memory_controller_utilization_ratio", help, without_node, memory_busy)

    def _device_labels(self, device: Device) -> dict[str, str]:
        monitor = self._monitors[device.vendor]
        return {
            "device_index": str(device.index),
            "device_uuid": device.id,
            "device_type": monitor.type_prefix + printable(device.model, 100),
            **({"zone": monitor.zone} if monitor.zone else {}),
        }


def _legacy_labels_with_parts(labels: Labels, reading: Reading) -> Labels:
    parts = {"data" if part == "buffer" else part: str(amount) for part, amount in reading.use.memory_parts.items()}
    return _as_legacy(labels) | parts
