"""Use per container under our own names, and under those of upstream's monitor."""

from collections.abc import Iterable, Mapping, Sequence

from hami_plugin.model.devices import MIB, Device
from hami_plugin.node.usage import Reading
from hami_plugin.telemetry.metrics import Labels, Page, label_set
from hami_plugin.text import printable
from hami_plugin.vendors.api import Monitor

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


def add_ours(page: Page, readings: Iterable[Reading]) -> None:
    """A container can have two shares of one device, which are one series here."""
    by_labels: dict[Labels, list[Reading]] = {}
    for each in readings:
        device = each.device
        labels = label_set(
            vendor=device.vendor, device=device.id, namespace=each.namespace, pod=each.pod, container=each.container
        )
        by_labels.setdefault(labels, []).append(each)
    groups = by_labels.values()
    firsts = [group[0] for group in groups]

    def add(name: str, help: str, values: Sequence[float | None]) -> None:
        page.gauge(f"hami_plugin_container_{name}", help, by_labels, values)

    memory = [_total([each.memory_bytes for each in group]) for group in groups]
    add("memory_allocated_bytes", "Memory that a container was given on a device", memory)
    cores = [sum(each.cores for each in group) for group in groups]
    add("cores_allocated", "Cores that a container was given on a device, in the vendor's unit", cores)
    used = [_total([each.use.memory_bytes for each in group]) for group in groups]
    add("memory_used_bytes", "Memory that a container uses on a device", used)
    busy = [each.use.busy_percent and each.use.busy_percent / 100 for each in firsts]
    add("cores_used_ratio", "Share of time that a container keeps a device's cores busy", busy)
    add("idle_seconds", "For how long a container has not used a device", [each.idle_seconds for each in firsts])


def _total(amounts: Sequence[int | None]) -> int | None:
    known = [amount for amount in amounts if amount is not None]
    return sum(known) if known else None


class _Rows:
    """Containers or devices, for which each gauge gives one figure apiece."""

    def __init__(self, page: Page, labels: Sequence[Mapping[str, str]], legacy: bool) -> None:
        self._page = page
        self._labels = [label_set(**each) for each in labels]
        self._legacy_labels = [label_set(**_as_legacy(each)) for each in labels] if legacy else None

    def add(self, name: str, help: str, values: Sequence[float | None]) -> None:
        self._page.gauge(name, help, self._labels, values)
        if self._legacy_labels and name in _LEGACY_NAMES:
            self._page.gauge(_LEGACY_NAMES[name], help, self._legacy_labels, values)


def _as_legacy(labels: Mapping[str, str]) -> dict[str, str]:
    return {_LEGACY_LABELS[key]: value for key, value in labels.items() if key in _LEGACY_LABELS}


class UpstreamGauges:
    """Adds the series of upstream's monitors to one scrape's page, for the vendors that have one."""

    def __init__(self, page: Page, monitors: Mapping[str, Monitor], legacy: bool) -> None:
        self._page = page
        self._monitors = monitors
        self._legacy = legacy

    def add_containers(self, readings: Iterable[Reading]) -> None:
        readings = [each for each in readings if each.device.vendor in self._monitors]
        self._add_use([each for each in readings if each.use.memory_bytes is not None])
        labels = [{**self._container_labels(each), **each.use.partition} for each in readings if each.use.partition]
        partitions = _Rows(self._page, labels, self._legacy)
        partitions.add("hami_mig_device_info", "The MIG instance that a container has", [1] * len(labels))

    def _add_use(self, readings: Sequence[Reading]) -> None:
        labels = [self._container_labels(each) for each in readings]
        rows = _Rows(self._page, labels, self._legacy)
        used = [each.use.memory_bytes for each in readings]
        rows.add("hami_vgpu_memory_used_bytes", "Memory that a container uses on a device", used)
        rows.add("hami_container_device_memory_bytes", "Equal to hami_vgpu_memory_used_bytes", used)
        limits = [each.memory_bytes for each in readings]
        rows.add("hami_vgpu_memory_limit_bytes", "Memory that a container may use on a device", limits)
        for part in ("context", "module", "buffer"):
            amounts = [each.use.memory_parts.get(part) for each in readings]
            rows.add(f"hami_vgpu_memory_{part}_bytes", f"The part that its {part}s take", amounts)
        help = "How busy a container keeps a device's cores, from 0 to 100"
        rows.add("hami_container_device_utilization_ratio", help, [each.use.busy_percent for each in readings])
        elapsed = [int(each.idle_seconds or 0) if each.use.active_at else None for each in readings]
        rows.add("hami_container_last_kernel_elapsed_seconds", "Time since a container's last kernel", elapsed)
        if self._legacy:
            with_parts = map(_legacy_labels_with_parts, labels, readings)
            self._page.gauge("Device_memory_desc_of_container", "Memory in use, with its parts", with_parts, used)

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
        labels = [self._device_labels(device) for device in devices]
        on_node = [each | {"node": node_name} if "zone" in each else each for each in labels]
        rows = _Rows(self._page, on_node, self._legacy)
        used = [each.usage.memory_mib and each.usage.memory_mib * MIB for each in devices]
        rows.add("hami_host_gpu_memory_used_bytes", "Memory in use on a device", used)
        busy = [each.usage.busy_percent for each in devices]
        rows.add("hami_host_gpu_utilization_ratio", "How busy a device's cores are, from 0 to 100", busy)
        _Rows(self._page, labels, legacy=False).add(
            "hami_host_gpu_memory_controller_utilization_ratio",
            "How busy a device's memory is, from 0 to 100",
            [each.memory_busy_percent for each in devices],
        )

    def _device_labels(self, device: Device) -> dict[str, str]:
        monitor = self._monitors[device.vendor]
        return {
            "device_index": str(device.index),
            "device_uuid": device.id,
            "device_type": monitor.type_prefix + printable(device.model, 100),
            **({"zone": monitor.zone} if monitor.zone else {}),
        }


def _legacy_labels_with_parts(labels: Mapping[str, str], reading: Reading) -> Labels:
    parts = {"data" if part == "buffer" else part: str(amount) for part, amount in reading.use.memory_parts.items()}
    return label_set(**_as_legacy(labels), **parts)
