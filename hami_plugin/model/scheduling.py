"""What vendors and commands need to know of a scheduler, without knowing which one it is."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hami_plugin.model.devices import Slice


@dataclass(frozen=True)
class Family:
    """One kind of device as the scheduler's config describes it. This is all that a command knows far from the node."""

    word: str
    resource: str  # counts its shares
    memory_resource: str | None = None
    core_resource: str | None = None
    whole_resource: str | None = None  # counts its devices, where a share is one core and assignments hold bit masks
    memory_mib: int | None = None
    cores: int | None = None
    shares: int | None = None
    slices: tuple[Slice, ...] = ()  # smallest first
    shares_setting: str = "share count"
    unit_setting: str = "unit"
    percent_resource: str | None = None  # asks for memory as a percentage of the device's
    memory_factor: int = 1  # the scheduler multiplies a request by it
    default_memory: int = 0  # for a request that names none; 0 is the whole device
    default_cores: int = 0
    counts_cores: bool = False  # a pod asks for a percentage, and the scheduler books that part of the device's cores
    most_memory_mib: int = 0  # a request up to this, though above `memory_mib`, gets the whole device
    in_pairs: bool = False  # the webhook turns one device into two, and rejects other odd counts


@dataclass(frozen=True)
class LimiterLayout:
    """Where the scheduler's own plugin puts a preloaded limiter, and what it tells it. The defaults are HAMi's."""

    below_hook_path: str = "/vgpu"  # from $HOOK_PATH to the library's folder
    caches: str = "containers"  # from there to the containers' folders
    earlier_caches: tuple[str, ...] = ()  # where its older releases kept them
    mounted_at: str | None = None  # the library's folder in a container, if not the host's
    oversubscribes_by_cores: bool = False  # else by memory
    sets_log_level: bool = True
    mounts_licence: bool = True
    opts_out_by_any_value: bool = False


@dataclass(frozen=True)
class SchedulerCapabilities:
    """How a scheduler wants a vendor's devices offered, and how its own plugin behaves."""

    scheduled: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)  # built-in config values that differ
    flags_beat_file: bool = True
    tallied: bool = False  # memory and cores are kubelet resources of their own
    partitions_on_demand: bool = False
    shared_cache: str | None = None  # where containers see the limiter's cache, if not beside the library
    limiter: LimiterLayout = LimiterLayout()
    has_device_config: bool = False  # it sizes shares by a config of its own, and not only by what the node publishes
    selects_by_attributes: bool = False  # a pod can ask for any kind of device that the node has, by its attributes
    requires_cdi: bool = False  # a container's edits reach the runtime only through CDI
