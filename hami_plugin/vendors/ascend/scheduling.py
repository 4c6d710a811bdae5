"""The annotations through which HAMi and Volcano schedule Ascend chips."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hami_plugin.config.flags import Flags
from hami_plugin.errors import ParseError
from hami_plugin.model.devices import Resource
from hami_plugin.model.pods import Node, Pod
from hami_plugin.schedulers import hami, placing, registers, volcano
from hami_plugin.schedulers.api import SchedulerKeys
from hami_plugin.schedulers.placing import Placing
from hami_plugin.schedulers.registers import Registered
from hami_plugin.schedulers.segments import Segment, json_objects

_SOFT = ("huawei.com/vnpu-mode", "hami-core")


def _entries(resource: Resource) -> list[Registered]:
    grouped = resource.word.startswith("Ascend910")
    return [
        replace(hami.registered(device, resource.word), custom={"NetworkID": device.group} if grouped else {})
        for device in resource.devices
    ]


def _link_chips(free: Sequence[Registered], count: int, node: Node) -> Sequence[Registered]:
    return placing.whole_pairs(free, count) if count > 1 and free[0].type == "Ascend910C" else free[:count]


def with_templates(resource: Resource, pod: Pod, found: list[Segment]) -> list[Segment]:
    """Adds each share's template and slicing mode. They go by position, since two containers can be on one chip."""
    key = f"huawei.com/{resource.word}"
    mode = pod.annotations.get("huawei.com/vnpu-mode", "")
    asked = {"soft": mode == "hami-core", "mode": mode}
    ids = [share.device for segment in found for share in segment.shares]
    details: list[dict[str, Any]] = [dict(asked) for _ in ids]
    if found and key in pod.annotations:
        entries = [entry for entry in json_objects(pod, key) if entry.get("UUID")]
        if [entry["UUID"] for entry in entries] != ids:
            raise ParseError(
                f"{key} names other chips than the assignment does; leave these annotations to the scheduler"
            )
        details = [{**asked, "temp": str(entry.get("temp") or "")} for entry in entries]
    return [
        segment._replace(shares=tuple(replace(share, details=details.pop(0)) for share in segment.shares))
        for segment in found
    ]


def hami_keys(flags: Flags) -> SchedulerKeys:
    return SchedulerKeys(
        capabilities=hami.CAPABILITIES,
        domain=hami.DOMAIN,
        register="hami.io/node-register-{word}",
        encode=lambda resource: registers.encode_json(_entries(resource)),
        decode=registers.decode_json,
        handshake="hami.io/node-handshake-{word}",
        allocated="hami.io/{word}-devices-allocated",
        to_allocate="hami.io/{word}-devices-to-allocate",
        lock=hami.LOCK,
        extras={"hami-vnpu-core": lambda resource: str(resource.devices[0].mode == "hami-core").lower()},
        complete=with_templates,
        soft_switch="hami-vnpu-core",
        placing=Placing(
            ids="hami.io/use-{word}-uuid",
            not_ids="hami.io/no-use-{word}-uuid",
            soft=_SOFT,
            link=_link_chips,
        ),
        word="Ascend",
        resource="huawei.com/{word}",
    )


def volcano_keys(flags: Flags) -> SchedulerKeys:
    return replace(
        hami_keys(flags),
        encode=lambda resource: registers.encode_json(map(volcano.full_if_faulty, _entries(resource))),
        handshake=None,
        placing=Placing(soft=_SOFT, one_container_a_device=True),
    )
