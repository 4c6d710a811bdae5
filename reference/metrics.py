"""The metrics, from the code that answers a scrape. It is given one sample of everything that has series."""

from collections.abc import Iterable
from typing import get_args

from prometheus_client.metrics import MetricWrapperBase

from hami_plugin.daemon import gauges, usage_gauges
from hami_plugin.model.allocation import Allocation, Use
from hami_plugin.model.devices import Device
from hami_plugin.model.problems import Problem
from hami_plugin.model.usage import OutsideKind, OutsideUse
from hami_plugin.node.usage import Reading
from hami_plugin.telemetry import metrics
from hami_plugin.vendors.api import Monitor
from reference.markdown import code, section, sentence, table

Row = tuple[str, str, str, str]
_HEADERS = ("Name", "Type", "Labels", "Meaning")


class _Recorder(metrics.Gauges):
    """Notes each gauge that is added, whether or not it has a value."""

    def __init__(self) -> None:
        self.rows: list[Row] = []

    def add(
        self, name: str, help: str, labels: Iterable[metrics.Labels], values: object, keep_empty: bool = False
    ) -> None:
        self.rows.append((code(name), "gauge", code(*next(iter(labels))), sentence(help)))


def _sample() -> tuple[Device, Reading]:
    device = Device("vendor", "id", 0, "model", shares=1)
    partition = {"mig_uuid": "", "profile": "", "gpu_instance_id": "", "compute_instance_id": ""}
    allocation = Allocation(vendor="vendor", resource="resource", pod_uid="uid", container_name="container", shares=())
    use = Use(allocation=allocation, position=0, memory_bytes=0, partition=partition)
    return device, Reading("namespace", "pod", "container", device, 0, 0, 0, 0, use, None)


def _own_gauges() -> list[Row]:
    device, reading = _sample()
    uses = [OutsideUse(kind=kind, vendor=device.vendor, device=device.id) for kind in get_args(OutsideKind)]
    recorder = _Recorder()
    gauges.add_devices(recorder, [device], [])
    usage_gauges.add_containers(recorder, [reading])
    usage_gauges.add_outside_use(recorder, uses, [device], {})
    gauges.add_daemon(recorder, True, {"resource": True}, [Problem("Code", "")])
    return recorder.rows


def _upstream_gauges(legacy: bool) -> list[Row]:
    device, reading = _sample()
    recorder = _Recorder()
    upstream = usage_gauges.UpstreamGauges(recorder, {device.vendor: Monitor("", "zone")}, legacy)
    upstream.add_containers([reading])
    upstream.add_devices([device], "node")
    return recorder.rows


def _counters() -> list[Row]:
    rows = []
    for metric in vars(metrics).values():
        if isinstance(metric, MetricWrapperBase):
            (family,) = metric.describe()
            name = f"{family.name}_total" if family.type == "counter" else family.name
            rows.append((code(name), family.type, code(*metric._labelnames), sentence(family.documentation)))
    return rows


def render() -> str:
    current = _upstream_gauges(legacy=False)
    legacy = [row for row in _upstream_gauges(legacy=True) if row not in current]
    return "\n".join(
        [
            section("Devices, containers and the daemon", table(_HEADERS, [*_own_gauges(), *_counters()])),
            section("The series of HAMi's monitors", table(_HEADERS, current)),
            section("The series that --legacy-metrics adds", table(_HEADERS, legacy)),
        ]
    )
