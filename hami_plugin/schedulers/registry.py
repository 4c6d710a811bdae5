"""Every dialect that the daemon speaks."""

from collections.abc import Callable

from hami_plugin.config.flags import Flags, Option, one_of
from hami_plugin.model.description import CORDON
from hami_plugin.model.devices import SchedulerCapabilities
from hami_plugin.schedulers import hami, volcano
from hami_plugin.schedulers.api import Scheduler

DRA = SchedulerCapabilities(scheduled=True, selects_by_attributes=True, requires_cdi=True)
SCHEDULERS: dict[str, Callable[[Flags], Scheduler]] = {
    "hami": hami.scheduler,
    "volcano": volcano.scheduler,
    "none": lambda flags: Scheduler("none", {}),
    "dra": lambda flags: Scheduler("dra", {}, default_capabilities=DRA, uses_dra=True),
}
SCHEDULER = Option("scheduler", one_of(*SCHEDULERS), "hami", "who picks the devices: hami, volcano, none or dra")
CORDON_KEYS = (CORDON, hami.CORDON)
OPTIONS = (SCHEDULER, hami.REGISTER_FORMAT, hami.FAULT_TAINT)


def chosen(flags: Flags) -> Scheduler:
    return SCHEDULERS[flags[SCHEDULER]](flags)
