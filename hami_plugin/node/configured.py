"""One vendor together with its config: reloading it, and falling back when it is broken."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.config.keeping import Keeper
from hami_plugin.config.placing import place
from hami_plugin.config.required import empty_mounts
from hami_plugin.config.sources import Choice, ChoosesConfig, Source, given_paths, read_sources
from hami_plugin.config.view import ConfigView
from hami_plugin.errors import ConfigError, NoConfigChosen
from hami_plugin.host.state import StateDirectory
from hami_plugin.host.system import Host
from hami_plugin.model.allocation import IdsInUse
from hami_plugin.model.devices import Inventory
from hami_plugin.model.problems import Problem
from hami_plugin.model.scheduling import SchedulerCapabilities
from hami_plugin.node.list_limit import within_list_limit
from hami_plugin.node.policy_changes import Occupancy
from hami_plugin.node.tracker import DeviceTracker
from hami_plugin.text import excerpt
from hami_plugin.vendors.api import Context, Notice
from hami_plugin.vendors.registry import VENDORS


@dataclass(frozen=True)
class _LastGood:
    """The schema of VENDOR-config.json."""

    sources: tuple[tuple[str, bool, str], ...] | None = None  # path, whether it is per-node, and text
    kept: tuple[str, ...] = ()  # the paths of those that have vanished
    scheduler: str = ""  # how it accounts for shares, which is all that the node core knows of it


@dataclass(frozen=True)
class _Remembered:
    """The schema of node.json."""

    labels: dict[str, str]
    cordoned: frozenset[str] = frozenset()


def remembered_node(state: StateDirectory) -> tuple[Mapping[str, str], frozenset[str]]:
    """Returns the labels and the cordoned ids that the Node had when the daemon last saw it."""
    stored = state.file("node").load_as(_Remembered, _Remembered({}))
    return stored.labels, stored.cordoned


class ConfiguredVendor:
    """A vendor and the config that is in force for it."""

    def __init__(self, tracker: DeviceTracker) -> None:
        self.tracker = tracker
        self.vendor = vendor = tracker.vendor
        self.name = vendor.name
        self._last_good = vendor.context.state.file(f"{vendor.name}-config")
        self._blocks = [block for known in VENDORS.values() for block in known.config_blocks]
        capabilities = vendor.context.capabilities
        self._scheduler = f"scheduled={capabilities.scheduled} tallied={capabilities.tallied}"
        self.has_served = self._stored() is not None  # before this run
        self._required = () if self.has_served else vendor.flags[options.REQUIRE_CONFIG]  # until it first serves
        self._found: list[Source] = []  # also the files that this node has not chosen
        self._tried: object = None
        self.sources: tuple[Source, ...] | None = None  # in force; None while nothing may be offered
        self.error: str | None = None
        self.needs_label = False  # the error is only that no node label chooses a config
        self._is_provisional = False  # a key was chosen before the node's labels were known, so it is no last good one
        self.view = self._view((), {})  # so that the hardware can be described whatever the files say

    def _view(self, sources: tuple[Source, ...], labels: Mapping[str, str]) -> ConfigView:
        node_name = self.vendor.context.node_name
        view = ConfigView(sources, self.vendor.flags, node_name, labels, self._earlier(), self._blocks)
        self.vendor.configure(view)
        return view

    def _put_in_force(self, sources: tuple[Source, ...], labels: Mapping[str, str]) -> None:
        self.view = self._view(sources, labels)
        self.sources = tuple(source.storable() for source in self.view.readable)

    def reconfigure(self, labels: Mapping[str, str], read: Callable[[], tuple[Source, ...]] | None = None) -> bool:
        """Takes in the node's labels, reads the config files again, and returns whether anything has changed."""
        has_paused_or_resumed = self.tracker.upgrade.follow_labels(labels)
        return self._reread(labels, read) or has_paused_or_resumed

    def _reread(self, labels: Mapping[str, str], read: Callable[[], tuple[Source, ...]] | None) -> bool:
        before = self.sources, self.view.effective, self.view.warnings, self.error
        tried = self._tried
        self._tried = None
        try:
            sources = read() if read else read_sources(self.vendor.flags)
            self._tried = sources, labels
            if self._tried == tried:
                return False
            self._take(sources, labels)
            self.error = None
            self.needs_label = False
        except ConfigError as error:
            self.error = str(error)
            self.needs_label = isinstance(error, NoConfigChosen)
            if self._is_provisional and labels:
                self.sources = None
                self._is_provisional = False
            if self.sources is None:
                self._fall_back(labels)
        return (self.sources, self.view.effective, self.view.warnings, self.error) != before

    def _take(self, sources: tuple[Source, ...], labels: Mapping[str, str]) -> None:
        """Puts the files in force, together with the last good copy of those that have vanished."""
        self._found = [source for source in sources if not source.fault]
        earlier = self._earlier()
        choice = Choice(sources)
        if isinstance(self.vendor, ChoosesConfig):
            choice = self.vendor.choose_config(sources, earlier, labels, self._blocks)
        found = place(choice.sources, self._blocks, earlier)
        _check_not_emptied(found, earlier)
        keeper = Keeper(
            node_name=self.vendor.context.node_name,
            blocks=self.vendor.config_blocks,
            lists=self.view.lists_read,
            watched=[path for path, _ in given_paths(self.vendor.flags)],
        )
        merged = keeper.merge(earlier, found)
        self._put_in_force(tuple(merged), labels)
        self.view.warnings += {source.path: keeper.warning(source) for source in merged if source.kept}.values()
        self.view.warnings += choice.warnings
        self._is_provisional = bool(choice.chosen) and not labels
        if choice.chosen:
            self.view.note("config key", choice.chosen, choice.reason)
            self.view.goes_by_labels = True

    def _earlier(self) -> tuple[Source, ...]:
        return (self._stored() or ()) if self.sources is None else self.sources

    def _stored(self) -> tuple[Source, ...] | None:
        """Returns the last good files of an earlier run.

        Another scheduler's device config is left out: its shares would be offered with nothing to account for them.
        """
        stored = self._last_good.load_as(_LastGood, _LastGood())
        if stored.sources is None:
            return None
        files = [Source(*file, kept=file[0] in stored.kept) for file in stored.sources]
        is_same = stored.scheduler in ("", self._scheduler)
        placed = place([file for file in files if is_same or file.per_node], self._blocks)
        return tuple(source for source in placed if not source.fault)

    def _fall_back(self, labels: Mapping[str, str]) -> None:
        if (stored := self._stored()) is not None:
            try:
                self._put_in_force(stored, labels)
            except ConfigError as error:
                self.error = f"{self.error}; nor can the stored copy be used: {error}"

    def summary(self) -> str:
        files = [source.path for source in self.sources or ()]
        used = [file for file in files if any(setting.origin.startswith(file) for setting in self.view.effective)]
        if used:
            return f"settings come from {' and '.join(used)}"
        stands_alone = self.vendor.context.capabilities.selects_by_attributes
        caution = "" if stands_alone else "; the scheduler's config must have the same values"
        return f"running on built-in values, which are the defaults of HAMi's chart{caution}"

    def inventory(self, in_use: IdsInUse) -> Inventory:
        """Returns the vendor's inventory with the config's problems. Without a good config nothing is offered."""
        found = within_list_limit(self.tracker.inventory(in_use))
        if not found.devices:
            return found
        problem = functools.partial(Problem, vendor=self.name)
        problems = [problem("ConfigWarning", warning) for warning in self.view.warnings]
        if self.sources is None:
            reason = f"until the config is corrected, as there is no earlier good copy: {self.error}"
            return _nothing_offered(found, "ConfigInvalid", f"nothing is offered {reason}")
        if missing := self._missing_config():
            return _nothing_offered(found, "ConfigNotFound", f"nothing is offered: {missing}")
        self._required = ()
        if self.error:
            problems.append(problem("ConfigInvalid", f"the last good config stays in force: {self.error}"))
        stored = [(source.path, source.per_node, source.text) for source in self.sources]
        kept = [source.path for source in self.sources if source.kept]
        if not self._is_provisional:
            self._last_good.save({"sources": stored, "kept": kept, "scheduler": self._scheduler})
        return replace(found, problems=(*problems, *found.problems))

    def _missing_config(self) -> str | None:
        """Describes a config that --require-config names and that a node which has never served cannot see."""
        flags = self.vendor.flags
        if not self._required or flags[options.ALLOW_WIDENING]:
            return None
        return empty_mounts(flags, [*(self.sources or ()), *self._found], self._required)


def _nothing_offered(found: Inventory, code: str, message: str) -> Inventory:
    devices = tuple(replace(device, shares=0) for device in found.devices)
    return Inventory(found.vendor, devices, (), (Problem(code, message, found.vendor, blocking=True),))


def _check_not_emptied(found: Sequence[Source], earlier: Sequence[Source]) -> None:
    """Raises ConfigError for a file that has become empty, which is far more often a failed write than meant."""
    for source in found:
        is_empty = not source.text and not source.fault
        if is_empty and any(old.is_within(source.path) and old.document() for old in earlier):
            raise ConfigError(f"{source.path} has become empty; if you want no settings, write {{}} in it")


def wanted_vendors(
    flags: Flags,
    host: Host,
    state: StateDirectory,
    capabilities: Callable[[str], SchedulerCapabilities],
    node_name: str,
    report: Callable[[Notice], None] = lambda notice: None,
    occupancy: Occupancy | None = None,
) -> list[ConfiguredVendor]:
    wanted = [name.lower() for name in flags[options.VENDORS]]
    for name in (*wanted, *(vendor for vendor, _ in flags[options.HOOK_PATH] if vendor)):
        if name not in VENDORS:
            raise ConfigError(f"there is no vendor {excerpt(name)}; choose from {', '.join(VENDORS)}")
    shared = functools.partial(Context, host=host, state=state, flags=flags, node_name=node_name, report=report)
    return [
        ConfiguredVendor(DeviceTracker(vendor, shared(capabilities=capabilities(name)), occupancy))
        for name, vendor in VENDORS.items()
        if name in wanted or not wanted
    ]
