"""Every scheduler that the daemon works under. `vendors.registry` adds each vendor's keys to them."""

from hami_plugin.config.flags import Option, one_of
from hami_plugin.model.description import CORDON
from hami_plugin.model.scheduling import SchedulerCapabilities
from hami_plugin.schedulers import hami, volcano
from hami_plugin.schedulers.api import Scheduler

DRA = SchedulerCapabilities(scheduled=True, selects_by_attributes=True, requires_cdi=True)
SCHEDULERS = {
    scheduler.name: scheduler
    for scheduler in (
        hami.SCHEDULER,
        volcano.SCHEDULER,
        Scheduler("none"),
        Scheduler("dra", default_capabilities=DRA, uses_dra=True),
    )
}
SCHEDULER = Option(
    "scheduler",
    one_of(*SCHEDULERS),
    "hami",
    "what assigns devices to pods: HAMi's scheduler, Volcano's, the kubelet alone (none), or DRA",
)
CORDON_KEYS = (CORDON, hami.CORDON)
