"""One vendor together with its config: reloading it, and falling back when it is broken."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.config.sources import Source, read_sources
from hami_plugin.config.view import ConfigView
from hami_plugin.errors import ConfigError
from hami_plugin.host import Host
from hami_plugin.model import Held, Inventory, Terms
from hami_plugin.state import StateDirectory
from hami_plugin.text import excerpt
from hami_plugin.vendors.base import Context, Notice, Vendor
from hami_plugin.vendors.registry import VENDORS


@dataclass(frozen=True)
class _LastGood:
    """The schema of VENDOR-config.json."""

    sources: tuple[Source, ...] | None = None


@dataclass(frozen=True)
class _Remembered:
    """The schema of node.json."""

    labels: dict[str, str]
    cordoned: frozenset[str] = frozenset()


def remembered_cordons(state: StateDirectory) -> frozenset[str]:
    return state.file("node").load_as(_Remembered, _Remembered({})).cordoned


def remembered_labels(state: StateDirectory) -> Mapping[str, str]:
    return state.file("node").load_as(_Remembered, _Remembered({})).labels


class ConfiguredVendor:
    """A vendor and the config that is in force for it."""

    def __init__(self, vendor: Vendor) -> None:
        self.vendor = vendor
        self.name = vendor.name
        self._last_good = vendor.context.state.file(f"{vendor.name}-config")
        self.has_served = self._stored() is not None  # before this run
        self._tried: object = None
        self.sources: tuple[Source, ...] | None = None  # in force; None while nothing may be offered
        self.error: str | None = None
        self.view = self._view((), {})  # so that the hardware can be described whatever the files say

    def _view(self, sources: tuple[Source, ...], labels: Mapping[str, str]) -> ConfigView:
        earlier = self.sources or self._stored() or ()
        blocks = [block for vendor in VENDORS.values() for block in vendor.config_blocks]
        view = ConfigView(sources, self.vendor.flags, self.vendor.context.node_name, labels, earlier, blocks)
        self.vendor.configure(view)
        return view

    def _put_in_force(self, sources: tuple[Source, ...], labels: Mapping[str, str]) -> None:
        self.view = self._view(sources, labels)
        self.sources = tuple(source.storable() for source in self.view.readable)

    def reconfigure(self, labels: Mapping[str, str], read: Callable[[], tuple[Source, ...]] | None = None) -> bool:
        """Whether anything has changed."""
        before = self.sources, self.view.effective, self.view.warnings, self.error
        tried = self._tried
        self._tried = None
        try:
            sources = read() if read else read_sources(self.vendor.flags)
            self._tried = sources, labels
            if self._tried == tried:
                return False
            self._check_not_emptied(sources)
            self._put_in_force(sources, labels)
            self.error = None
        except ConfigError as error:
            self.error = str(error)
            if self.sources is None:
                self._fall_back(labels)
        return (self.sources, self.view.effective, self.view.warnings, self.error) != before

    def _stored(self) -> tuple[Source, ...] | None:
        return self._last_good.load_as(_LastGood, _LastGood()).sources

    def _check_not_emptied(self, sources: tuple[Source, ...]) -> None:
        """A file that has lost all of its content is a failed write far more often than a wish for defaults."""
        filled = {source.path for source in self.sources or self._stored() or () if source.text.strip()}
        for source in sources:
            if source.path in filled and not source.text.strip():
                raise ConfigError(f"{source.path} has become empty; write {{}} in it if that is meant")

    def _fall_back(self, labels: Mapping[str, str]) -> None:
        if (stored := self._stored()) is not None:
            try:
                self._put_in_force(stored, labels)
            except ConfigError as error:
                self.error = f"{self.error}; nor can the stored copy be used: {error}"

    def summary(self) -> str:
        files = [source.path for source in self.sources or ()]
        used = [file for file in files if any(each.origin.startswith(file) for each in self.view.effective)]
        if used:
            return f"settings come from {' and '.join(used)}"
        caution = "" if self.vendor.context.terms.by_claims else "; the scheduler's config must say the same"
        return f"running on built-in values, equal to HAMi's chart{caution}"

    def inventory(self, held: Held) -> Inventory:
        found = self.vendor.inventory(held)
        if not found.devices:
            return found
        problem = self.vendor.problem
        problems = [problem("ConfigWarning", warning) for warning in self.view.warnings]
        if self.sources is None:
            message = f"nothing is offered until the config is mended, as there is no earlier good copy: {self.error}"
            devices = tuple(replace(device, shares=0) for device in found.devices)
            return Inventory(self.name, devices, (), (problem("ConfigInvalid", message, blocking=True),))
        if self.error:
            problems.append(problem("ConfigInvalid", f"the last good config stays in force: {self.error}"))
        self._last_good.save({"sources": self.sources})
        return replace(found, problems=(*problems, *found.problems))


def wanted_vendors(
    flags: Flags,
    host: Host,
    state: StateDirectory,
    terms: Callable[[str], Terms],
    node_name: str,
    report: Callable[[Notice], None] = lambda notice: None,
) -> list[ConfiguredVendor]:
    wanted = [name.lower() for name in flags[options.VENDORS]]
    for name in (*wanted, *(vendor for vendor, _ in flags[options.HOOK_PATH] if vendor)):
        if name not in VENDORS:
            raise ConfigError(f"there is no vendor {excerpt(name)}; choose from {', '.join(VENDORS)}")
    return [
        ConfiguredVendor(vendor(Context(host, state, flags, terms(name), node_name, report)))
        for name, vendor in VENDORS.items()
        if name in wanted or not wanted
    ]
