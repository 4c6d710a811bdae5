"""Use per container under our own names, and under those of upstream's monitor."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from hami_plugin.metrics import Labels, Page, label_set
from hami_plugin.model import MIB, Device
from hami_plugin.text import printable
from hami_plugin.usage.meter import Reading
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


class _Series(NamedTuple):
    """Adds series that have one set of labels."""

    page: Page
    labels: Labels
    legacy_labels: Labels | None

    def add(self, name: str, value: float | None) -> None:
        self.page.gauge(name, _HELP[name], self.labels, value)
        if self.legacy_labels and name in _LEGACY_NAMES:
            self.page.gauge(_LEGACY_NAMES[name], _HELP[name], self.legacy_labels, value)


class UseGauges:
    """Adds use to one scrape's page."""

    def __init__(self, page: Page, node_name: str, monitors: Mapping[str, Monitor | None], legacy: bool) -> None:
        self._page = page
        self._node_name = node_name
        self._monitors = monitors
        self._legacy = legacy

    def add(self, devices: Iterable[Device], readings: Sequence[Reading]) -> None:
        self._add_ours(readings)
        for reading in readings:
            if monitor := self._monitors[reading.device.vendor]:
                self._add_container(reading, monitor)
        for device in devices:
            if monitor := self._monitors[device.vendor]:
                self._add_device(device, monitor)

    def _series(self, labels: Mapping[str, str], **legacy_only: str) -> _Series:
        if not self._legacy:
            return _Series(self._page, label_set(labels), None)
        renamed = {_LEGACY_LABELS[key]: each for key, each in labels.items() if key in _LEGACY_LABELS}
        return _Series(self._page, label_set(labels), label_set(renamed | legacy_only))

    def _add_ours(self, readings: Sequence[Reading]) -> None:
        """A container can have two partitions of one device, which are one series here."""
        by_device: dict[tuple[str, ...], list[Reading]] = {}
        for each in readings:
            key = each.device.vendor, each.device.id, each.namespace, each.pod, each.container
            by_device.setdefault(key, []).append(each)
        for names, group in by_device.items():
            ours = self._series(dict(zip(("vendor", "device", "namespace", "pod", "container"), names, strict=True)))
            use = group[0].use
            memory = sum(each.memory_bytes or 0 for each in group) or None
            ours.add("hami_plugin_container_memory_allocated_bytes", memory)
            ours.add("hami_plugin_container_cores_allocated", sum(each.cores for each in group))
            ours.add("hami_plugin_container_memory_used_bytes", use.memory_bytes)
            ours.add("hami_plugin_container_cores_used_ratio", use.busy_percent and use.busy_percent / 100)
            ours.add("hami_plugin_container_idle_seconds", group[0].idle_seconds)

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
            self._series({**labels, **use.partition}).add("hami_mig_device_info", 1)
        if use.memory_bytes is None:
            return
        series = self._series(labels)
        series.add("hami_vgpu_memory_used_bytes", use.memory_bytes)
        series.add("hami_vgpu_memory_limit_bytes", reading.memory_bytes)
        series.add("hami_container_device_utilization_ratio", use.busy_percent)
        for part in ("context", "module", "buffer"):
            series.add(f"hami_vgpu_memory_{part}_bytes", use.memory_parts.get(part))
        elapsed = use.active_at and max(0, int(time.time() - use.active_at))
        series.add("hami_container_last_kernel_elapsed_seconds", elapsed)
        if self._legacy:  # the legacy name of this one has the parts as labels
            parts = {"data" if part == "buffer" else part: str(amount) for part, amount in use.memory_parts.items()}
            series = self._series(labels, **parts)
        series.add("hami_container_device_memory_bytes", use.memory_bytes)

    def _add_device(self, device: Device, monitor: Monitor) -> None:
        labels = {
            "device_index": str(device.index),
            "device_uuid": device.id,
            "device_type": monitor.type_prefix + printable(device.model, 100),
            **({"zone": monitor.zone} if monitor.zone else {}),
        }
        on_node = self._series({**labels, "node": self._node_name} if monitor.zone else labels)
        used = device.usage.memory_mib
        on_node.add("hami_host_gpu_memory_used_bytes", used and used * MIB)
        on_node.add("hami_host_gpu_utilization_ratio", device.usage.busy_percent)
        self._series(labels).add("hami_host_gpu_memory_controller_utilization_ratio", device.memory_busy_percent)
