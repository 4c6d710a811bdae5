"""Use per container under our own names, and under those of upstream's monitor."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

from prometheus_client import Metric

from hami_plugin.model import Device
from hami_plugin.text import printable
from hami_plugin.usage.meter import MIB, Reading
from hami_plugin.vendors.base import Monitor

_HELP = {
    "hami_plugin_container_memory_allocated_bytes": "Memory that a container was given on a device",
    "hami_plugin_container_cores_allocated": "Cores that a container was given on a device, in the vendor's unit",
    "hami_plugin_container_memory_used_bytes": "Memory that a container uses on a device",
    "hami_plugin_container_cores_used_ratio": "Share of time that a container keeps a device's cores busy",
    "hami_plugin_container_idle_seconds": "For how long a container has not used a device",
    "hami_vgpu_memory_used_bytes": "Memory that a container uses on a device",
    "hami_vgpu_memory_limit_bytes": "Memory that a container may use on a device",
    "hami_vgpu_memory_context_bytes": "The part that its contexts take",
    "hami_vgpu_memory_module_bytes": "The part that its modules take",
    "hami_vgpu_memory_buffer_bytes": "The part that its buffers take",
    "hami_container_device_memory_bytes": "Equal to hami_vgpu_memory_used_bytes",
    "hami_container_device_utilization_ratio": "How busy a container keeps a device's cores, from 0 to 100",
    "hami_container_last_kernel_elapsed_seconds": "Time since a container's last kernel",
    "hami_mig_device_info": "The MIG instance that a container has",
    "hami_host_gpu_memory_used_bytes": "Memory in use on a device",
    "hami_host_gpu_utilization_ratio": "How busy a device's cores are, from 0 to 100",
    "hami_host_gpu_memory_controller_utilization_ratio": "How busy a device's memory is, from 0 to 100",
}
_LEGACY_NAMES = {
    "hami_vgpu_memory_used_bytes": "vGPU_device_memory_usage_in_bytes",
    "hami_vgpu_memory_limit_bytes": "vGPU_device_memory_limit_in_bytes",
    "hami_container_device_memory_bytes": "Device_memory_desc_of_container",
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


class UseGauges:
    """Collects one scrape's series. A figure that was not measured gets none."""

    def __init__(self, node_name: str, monitors: Mapping[str, Monitor | None], legacy: bool) -> None:
        self._node_name = node_name
        self._monitors = monitors
        self._legacy = legacy
        self._families: dict[str, Metric] = {}

    def collect(self, devices: Iterable[Device], readings: Sequence[Reading]) -> Iterator[Metric]:
        self._add_ours(readings)
        for reading in readings:
            if monitor := self._monitors[reading.device.vendor]:
                self._add_container(reading, monitor)
        for device in devices:
            if monitor := self._monitors[device.vendor]:
                self._add_device(device, monitor)
        return iter(self._families.values())

    def _sample(self, name: str, help: str, labels: dict[str, str], value: float) -> None:
        if name not in self._families:
            self._families[name] = Metric(name, help, "gauge")
        self._families[name].add_sample(name, labels, value)

    def _add(self, name: str, labels: dict[str, str], value: float | None, **legacy_only: str) -> None:
        if value is None:
            return
        self._sample(name, _HELP[name], labels, value)
        if self._legacy and name in _LEGACY_NAMES:
            renamed = {_LEGACY_LABELS[key]: each for key, each in labels.items() if key in _LEGACY_LABELS}
            self._sample(_LEGACY_NAMES[name], _HELP[name], renamed | legacy_only, value)

    def _add_ours(self, readings: Sequence[Reading]) -> None:
        """A container can have two partitions of one device, which are one series here."""
        by_device: dict[tuple[str, ...], list[Reading]] = {}
        for each in readings:
            key = each.device.vendor, each.device.id, each.namespace, each.pod, each.container
            by_device.setdefault(key, []).append(each)
        for names, group in by_device.items():
            labels = dict(zip(("vendor", "device", "namespace", "pod", "container"), names, strict=True))
            use = group[0].use
            busy = None if use.busy_percent is None else use.busy_percent / 100
            memory = sum(each.memory_bytes or 0 for each in group) or None
            self._add("hami_plugin_container_memory_allocated_bytes", labels, memory)
            self._add("hami_plugin_container_cores_allocated", labels, sum(each.cores for each in group))
            self._add("hami_plugin_container_memory_used_bytes", labels, use.memory_bytes)
            self._add("hami_plugin_container_cores_used_ratio", labels, busy)
            self._add("hami_plugin_container_idle_seconds", labels, group[0].idle_seconds)

    def _add_container(self, reading: Reading, monitor: Monitor) -> None:
        use = reading.use
        labels = {
            "namespace": reading.namespace,
            "pod": reading.pod,
            "container": reading.container,
            "vdevice_index": str(use.position),
            "device_uuid": reading.device.id,
            **({"zone": monitor.zone} if monitor.zone else {}),
        }
        if use.partition:
            self._add("hami_mig_device_info", {**labels, **use.partition}, 1)
        if use.memory_bytes is None:
            return
        parts = {"data" if part == "buffer" else part: str(amount) for part, amount in use.memory_parts.items()}
        self._add("hami_vgpu_memory_used_bytes", labels, use.memory_bytes)
        self._add("hami_vgpu_memory_limit_bytes", labels, reading.memory_bytes)
        self._add("hami_container_device_utilization_ratio", labels, use.busy_percent)
        self._add("hami_container_device_memory_bytes", labels, use.memory_bytes, **parts)
        for part in ("context", "module", "buffer"):
            self._add(f"hami_vgpu_memory_{part}_bytes", labels, use.memory_parts.get(part))
        elapsed = use.active_at and max(0, int(time.time() - use.active_at))
        self._add("hami_container_last_kernel_elapsed_seconds", labels, elapsed)

    def _add_device(self, device: Device, monitor: Monitor) -> None:
        labels = {
            "device_index": str(device.index),
            "device_uuid": device.id,
            "device_type": monitor.type_prefix + printable(device.model, 100),
            **({"zone": monitor.zone} if monitor.zone else {}),
        }
        on_node = {**labels, "node": self._node_name} if monitor.zone else labels
        used = device.usage.memory_mib
        self._add("hami_host_gpu_memory_used_bytes", on_node, used and used * MIB)
        self._add("hami_host_gpu_utilization_ratio", on_node, device.usage.busy_percent)
        self._add("hami_host_gpu_memory_controller_utilization_ratio", labels, device.memory_busy_percent)
