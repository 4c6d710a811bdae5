"""Finds the devices that the ids, indexes and models in a config stand for. A `verb` says what is done to them."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence

from hami_plugin.host.state import StateFile
from hami_plugin.model.devices import Device
from hami_plugin.text import excerpt

_SHORTEST_PREFIX = 6
_SHORT_ID = 12  # as the commands print an id
_SPACED_DIE_ID = re.compile(r"\b[0-9a-f]{8}(?: [0-9a-f]{8}){4}\b")  # as npu-smi prints it
Pins = dict[int, dict[str, str | None]]  # for each index of the config, the bus address of its devices by their id


def _names(device: Device) -> tuple[str, ...]:
    return device.id, *device.aliases


def _index(device: Device) -> int:
    return device.index if device.card is None else device.card


def _words(entry: str) -> list[str]:
    """Splits an entry into ids, without the brackets, spaces and invisible characters that pasting adds."""
    visible = (char for char in unicodedata.normalize("NFKC", entry) if unicodedata.category(char) != "Cf")
    plain = "".join("-" if unicodedata.category(char) == "Pd" else char for char in visible).lower()
    plain = _SPACED_DIE_ID.sub(lambda die: die[0].replace(" ", "-"), plain)
    words = re.split(r"[^a-z0-9.-]+|(?<=[0-9a-f])-?(?=gpu-)", plain)
    return [word for word in (word.strip(".-").removeprefix("gpu-") for word in words) if word]


def _is_short_for(word: str, name: str) -> bool:
    """Tells whether the word is the end of an id as the commands print it, or the start of a random id."""
    counts_up = len(name.rpartition("-")[2]) <= 3
    return word == name[-_SHORT_ID:] or (not counts_up and len(word) >= _SHORTEST_PREFIX and name.startswith(word))


def _named(word: str, devices: Sequence[Device]) -> list[str]:
    names = [(name.lower().removeprefix("gpu-"), device.id) for device in devices for name in _names(device)]
    exact = [device for name, device in names if name == word]
    return list(dict.fromkeys(exact or [device for name, device in names if _is_short_for(word, name)]))


def match_ids(entries: Sequence[str], devices: Sequence[Device], verb: str = "hides") -> tuple[set[str], list[str]]:
    """Returns the ids of the devices that the entries name, and a complaint for whatever names none or several."""
    named: set[str] = set()
    complaints = []
    for entry in filter(str.strip, entries):
        matches = {word: _named(word, devices) for word in _words(entry)}
        named.update(device for found in matches.values() for device in found)
        unmatched = [word for word, found in matches.items() if not found and len(word) >= _SHORTEST_PREFIX]
        complaints += [
            f"uuid {excerpt(word)} matches no device of this node, so it {verb} nothing; "
            "copy the id from `hami-plugin discover -o wide`"
            for word in (unmatched if any(matches.values()) else [entry])
        ]
        complaints += [
            f"uuid {excerpt(word)} fits {' and '.join(found)}, so it {verb} all of them; write the whole id"
            for word, found in matches.items()
            if len(found) > 1
        ]
    return named, complaints


def match_models(models: Sequence[str], devices: Sequence[Device]) -> tuple[set[str], list[str]]:
    """Returns the ids of the devices of these models, and a complaint for each model that the node lacks.

    A model matches whole words of the device's name in any case, so that A10 does not select an A100.
    """

    def spaced(name: str) -> str:
        return " ".join(["", *re.findall(r"[a-z0-9]+", name.lower()), ""])

    names = {device.id: spaced(f"{device.vendor} {device.model}") for device in devices}
    matches = {
        model: {device_id for device_id, name in names.items() if spaced(model).strip() and spaced(model) in name}
        for model in models
    }
    present = " and ".join(dict.fromkeys(device.model for device in devices))
    complaints = [
        f"model {excerpt(model)} matches no device of this node, which has {present}"
        for model, found in matches.items()
        if not found
    ]
    return set().union(*matches.values()), complaints


def _pinned(index: int, pinned: Mapping[str, str | None], devices: Sequence[Device]) -> list[Device]:
    """Finds the devices that an index stands for: those it matched first, or their replacements in the same slot."""
    if not pinned:
        numbered = [device for device in devices if _index(device) == index]
        return [device for device in numbered if device.listed] or numbered
    known = {name for device in devices for name in _names(device)}
    vacated = {bus for name, bus in pinned.items() if bus and name not in known}
    found = [device for device in devices if pinned.keys() & _names(device) or device.bus_id in vacated]
    cards = {_index(device) for device in found if device.listed}  # the chips of an Ascend card share an index
    return [device for device in devices if device in found or (device.listed and _index(device) in cards)]


def index_complaints(index: int, found: Sequence[Device], verb: str = "hides") -> Iterator[str]:
    """Yields a complaint if an index stands for no device, or for one that now has another index."""
    if not found:
        yield f"index {index} matches no device of this node, so it {verb} nothing; see `hami-plugin discover`"
    for device in found:
        if _index(device) != index:
            yield (
                f"index {index} still {verb} {device.id}, which it first matched and whose index is now "
                f"{_index(device)}; name the device by uuid to end this warning"
            )


class PinnedIndexes:
    """Keeps each index of the config with the device that it first matched, since a lost card renumbers the rest."""

    def __init__(self, file: StateFile) -> None:
        self._file = file

    def resolve(self, indexes: Sequence[int], devices: Sequence[Device]) -> dict[int, list[Device]]:
        """Returns the devices that each index stands for, and forgets every other index."""
        stored = self._file.load_as(Pins, {})
        cards = [device for device in devices if not device.parent]
        found = {index: _pinned(index, stored.get(index, {}), cards) for index in indexes}
        pins = {
            str(index): stored.get(index, {}) | {device.id: device.bus_id for device in matched}
            for index, matched in found.items()
        }
        if pins or stored:
            self._file.save(pins)
        return found
