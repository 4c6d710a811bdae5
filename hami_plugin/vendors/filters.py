"""The per-node setting that hides devices, which both upstream formats share."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hami_plugin.config.flags import listed, text, whole
from hami_plugin.config.view import ConfigView, Section
from hami_plugin.host.state import StateFile
from hami_plugin.text import excerpt

_SHORTEST_PREFIX = 6
_SHORT_ID = 12  # as the commands print an id
Pins = dict[int, dict[str, str | None]]  # for each index of the filter, the bus address of its devices by their id


class DeviceFilter(NamedTuple):
    """The devices that the operator keeps for other uses, as the config names them."""

    ids: tuple[str, ...] = ()
    indexes: tuple[int, ...] = ()
    configured: bool = False  # a config file was read, so an index that is missing here has been taken out


@dataclass(frozen=True)
class Candidate:
    """A device as a filter sees it."""

    names: tuple[str, ...]  # its stable id comes first
    index: int | None = None
    bus_id: str | None = None
    listed: bool = True  # the last probe found it, so its index is current

    @property
    def id(self) -> str:
        return self.names[0]


def _words(entry: str) -> list[str]:
    """Splits an entry into ids, without the brackets, spaces and invisible characters that pasting adds."""
    visible = (char for char in unicodedata.normalize("NFKC", entry) if unicodedata.category(char) != "Cf")
    plain = "".join("-" if unicodedata.category(char) == "Pd" else char for char in visible).lower()
    plain = re.sub(
        r"\b[0-9a-f]{8}(?: [0-9a-f]{8}){4}\b", lambda die: die[0].replace(" ", "-"), plain
    )  # as npu-smi has it
    words = re.split(r"[^a-z0-9.-]+|(?<=[0-9a-f])-?(?=gpu-)", plain)
    return [word for word in (word.strip(".-").removeprefix("gpu-") for word in words) if word]


def _is_short_for(word: str, name: str) -> bool:
    """Whether the word is the start of a random id, or the end of an id that counts up."""
    if len(name.rpartition("-")[2]) <= 3:
        return word == name[-_SHORT_ID:]
    return len(word) >= _SHORTEST_PREFIX and name.startswith(word)


def _named(word: str, devices: Sequence[Candidate]) -> list[str]:
    names = [(name.lower().removeprefix("gpu-"), device.id) for device in devices for name in device.names]
    exact = [device for name, device in names if name == word]
    return list(dict.fromkeys(exact or [device for name, device in names if _is_short_for(word, name)]))


def match_ids(entries: Sequence[str], devices: Sequence[Candidate]) -> tuple[set[str], list[str]]:
    """Returns the ids of the devices that the entries name, and a complaint for whatever names none or several."""
    hidden: set[str] = set()
    complaints = []
    for entry in filter(str.strip, entries):
        matches = {word: _named(word, devices) for word in _words(entry)}
        hidden.update(device for found in matches.values() for device in found)
        unmatched = [word for word, found in matches.items() if not found and len(word) >= _SHORTEST_PREFIX]
        complaints += [
            f"uuid {excerpt(word)} matches no device of this node, so it hides nothing; "
            "copy the id from `hami-plugin discover -o wide`"
            for word in (unmatched if any(matches.values()) else [entry])
        ]
        complaints += [
            f"uuid {excerpt(word)} fits {' and '.join(found)}, so all of them are hidden; write the whole id"
            for word, found in matches.items()
            if len(found) > 1
        ]
    return hidden, complaints


def _pinned(index: int, pinned: Mapping[str, str | None], devices: Sequence[Candidate]) -> list[Candidate]:
    """Finds the devices that an index stands for: those it matched first, or their replacements in the same slot."""
    if not pinned:
        numbered = [device for device in devices if device.index == index]
        return [device for device in numbered if device.listed] or numbered
    known = {name for device in devices for name in device.names}
    vacated = {bus for name, bus in pinned.items() if bus and name not in known}
    found = [device for device in devices if pinned.keys() & device.names or device.bus_id in vacated]
    cards = {device.index for device in found if device.listed}  # the chips of an Ascend card share an index
    return [device for device in devices if device in found or (device.listed and device.index in cards)]


def _index_complaints(index: int, found: Sequence[Candidate]) -> Iterator[str]:
    if not found:
        yield f"index {index} matches no device of this node, so it hides nothing; see `hami-plugin discover`"
    for device in found:
        if device.index != index:
            yield (
                f"index {index} still hides {device.id}, which it first matched and whose index is now "
                f"{device.index}; name the device by uuid to end this warning"
            )


class HiddenDevices:
    """Applies a filter. An index stays with the device that it first matched, since a lost card renumbers the rest."""

    def __init__(self, file: StateFile) -> None:
        self._file = file

    def resolve(self, rules: DeviceFilter, devices: Sequence[Candidate]) -> tuple[frozenset[str], list[str]]:
        """Returns the ids of the hidden devices, and warnings about the rules."""
        if not devices or not rules.configured:
            return frozenset(), []
        hidden, complaints = match_ids(rules.ids, devices)
        stored = self._file.load_as(Pins, {})
        pins: Pins = {}
        for index in dict.fromkeys(rules.indexes):
            found = _pinned(index, stored.get(index, {}), devices)
            pins[index] = stored.get(index, {}) | {device.id: device.bus_id for device in found}
            hidden.update(device.id for device in found)
            complaints += _index_complaints(index, found)
        if pins or stored:
            self._file.save({str(index): pinned for index, pinned in pins.items()})
        return frozenset(hidden), [f"filterDevices.{complaint}" for complaint in dict.fromkeys(complaints)]


def read_filter(config: ConfigView, entries: Sequence[Section]) -> DeviceFilter:
    blocks = [entry.section("filterDevices") for entry in entries]
    for block in blocks:
        block.check_keys(("uuid", "index"), closed=True)
    ids: tuple[str, ...] = config.pick("filterDevices.uuid", listed(text), (), *((block, "uuid") for block in blocks))
    indexes: tuple[int, ...] = config.pick(
        "filterDevices.index", listed(whole()), (), *((block, "index") for block in blocks)
    )
    # Whichever of a node's repeated entries wins, each was written to keep its devices from pods.
    named = [block for entry, block in zip(entries, blocks, strict=True) if "name" in entry]
    ids += tuple(each for block in named if "uuid" in block for each in block.require("uuid", listed(text)))
    indexes += tuple(each for block in named if "index" in block for each in block.require("index", listed(whole())))
    return DeviceFilter(ids, indexes, configured=bool(config.readable))
