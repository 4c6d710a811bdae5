"""What the protocols of Volcano's deviceshare plugin have in common for all vendors."""

from dataclasses import replace

from hami_plugin.schedulers.api import Scheduler
from hami_plugin.schedulers.placing import Rules
from hami_plugin.schedulers.registers import Registered

_RULES = Rules(
    usual_name="volcano",
    places_init_containers=False,
    overlooks_later_containers=True,
    not_checked=("its Volcano queue and PodGroup",),
    hints={
        "minAvailable is satisfied": "the rest of its gang does not fit; see `kubectl describe podgroup`",
        "pod group is not ready": "`kubectl describe podgroup` shows whether its queue or its gang holds it back",
    },
)
SCHEDULER = Scheduler(
    "volcano",
    rules=_RULES,
    anonymous_lock=True,
    scheduler_name="volcano",
    bypass_hint=(
        "It did not pass through Volcano's deviceshare plugin: set schedulerName: volcano, remove spec.nodeName, and "
        "check that deviceshare.VGPUEnable or AscendHAMiVNPUEnable is on. (Without deviceshare, use --scheduler none.)"
    ),
)


def full_if_faulty(entry: Registered) -> Registered:
    """Gives a faulty device no shares. Volcano never reads the health field, but it skips a device that is full."""
    return entry if entry.healthy else replace(entry, count=0)
