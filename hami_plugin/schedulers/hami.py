"""What HAMi's protocol has in common for all vendors. Each vendor's own keys are in its `scheduling` module."""

from hami_plugin.model.devices import Device
from hami_plugin.model.scheduling import SchedulerCapabilities
from hami_plugin.schedulers.api import Scheduler
from hami_plugin.schedulers.placing import Rules
from hami_plugin.schedulers.registers import Registered

DOMAIN = "hami.io"
LOCK = "hami.io/mutex.lock"
CORDON = "hami.io/device-cordon"
CAPABILITIES = SchedulerCapabilities(scheduled=True, has_device_config=True)
POLICY = "hami.io/gpu-scheduler-policy"
_RULES = Rules(
    usual_name="hami-scheduler",
    has_webhook=True,
    counts_allocatable=False,
    sidecars_last=False,
    policy=POLICY,
    hints={
        "ResourceQuotaNotFit": "HAMi reports the namespace's ResourceQuota; see `kubectl describe resourcequota`",
        "ExclusiveDeviceAllocateConflict": "check whether HAMi's scheduler runs with mutex as its default GPU policy",
        "has been locked": "another pod held the node lock; the scheduler tries again by itself",
        "node unregistered": (
            "if HAMi's scheduler counts these nodes as unregistered, check its node selector, and that the nodes' "
            "--register-format suits its version"
        ),
    },
)
SCHEDULER = Scheduler(
    "hami",
    rules=_RULES,
    has_config_maps=True,
    bypass_hint=(
        "It did not pass through HAMi's scheduler: remove spec.nodeName and check that HAMi's webhook is running. "
        "(A node without HAMi needs --scheduler none.)"
    ),
)


def registered(device: Device, type_name: str) -> Registered:
    """Returns a device's entry in the register."""
    return Registered(
        id=device.id,
        index=device.index,
        count=device.shares,
        memory=device.offered_memory_mib,
        cores=device.offered_cores,
        type=type_name,
        numa=device.numa_node or 0,
        healthy=device.healthy,
    )
