"""Every vendor that the daemon knows, and the schedulers and DRA profiles that follow from them."""

from hami_plugin.config.flags import Flags
from hami_plugin.schedulers import registry as schedulers
from hami_plugin.schedulers.api import Scheduler
from hami_plugin.vendors.amd.vendor import Amd
from hami_plugin.vendors.api import Vendor
from hami_plugin.vendors.ascend.vendor import Ascend
from hami_plugin.vendors.dra import DraProfile
from hami_plugin.vendors.neuron.vendor import Neuron
from hami_plugin.vendors.nvidia.vendor import Nvidia

VENDORS: dict[str, type[Vendor]] = {vendor.name: vendor for vendor in (Ascend, Neuron, Nvidia, Amd)}


def _scheduler(flags: Flags, name: str) -> Scheduler:
    """Returns a scheduler with every vendor's keys for it."""
    makers = {vendor.name: vendor.scheduler_keys.get(name) for vendor in VENDORS.values()}
    return schedulers.SCHEDULERS[name].with_keys({vendor: make(flags) for vendor, make in makers.items() if make})


def chosen_scheduler(flags: Flags) -> Scheduler:
    return _scheduler(flags, flags[schedulers.SCHEDULER])


def all_schedulers(flags: Flags) -> list[Scheduler]:
    return [_scheduler(flags, name) for name in schedulers.SCHEDULERS]


def dra_profiles(vendor: str) -> tuple[DraProfile, ...]:
    """Returns a vendor's DRA profiles, or else one that shares its devices by memory under our own name."""
    own = f"{vendor}.hami-plugin.io"
    return (VENDORS[vendor].dra_profiles if vendor in VENDORS else ()) or (DraProfile(vendor, own, own),)
