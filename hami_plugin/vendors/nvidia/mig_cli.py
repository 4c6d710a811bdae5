"""Parsers for `nvidia-smi mig`."""

import re
from typing import NamedTuple

from hami_plugin.errors import ParseError
from hami_plugin.text import excerpt

_N = r"([0-9]{1,4})"
_ROW = rf"^\| +{_N} +MIG ([\w.+-]{{1,30}}) +{_N} +"


class ProfileRow(NamedTuple):
    """One size of instance that a card can make."""

    gpu: int
    name: str
    id: int
    total: int
    memory_gib: float
    multiprocessors: int


class Placements(NamedTuple):
    """Where the instances of one profile can lie."""

    starts: tuple[int, ...]
    size: int


class Instance(NamedTuple):
    """One GPU instance that exists."""

    gpu: int
    name: str
    profile_id: int
    id: int
    start: int
    size: int

    def overlaps(self, start: int, size: int) -> bool:
        return self.start < start + size and start < self.start + self.size


def parse_profiles(text: str) -> list[ProfileRow]:
    """Parses `-lgip`."""
    rows = re.findall(rf"{_ROW}[0-9]+/{_N} +([0-9]{{1,4}}\.[0-9]{{1,4}}) +\w+ +{_N} ", text, re.MULTILINE | re.ASCII)
    if not rows:
        raise ParseError(f"`nvidia-smi mig -lgip` printed no profiles: {excerpt(text)}")
    return [
        ProfileRow(int(gpu), name, int(i), int(total), float(gib), int(sm)) for gpu, name, i, total, gib, sm in rows
    ]


def parse_placements(text: str) -> dict[int, Placements]:
    """Parses `-lgipp` of one GPU, by profile id."""
    rows = re.findall(rf"Profile ID +{_N} Placements? ?: \{{([0-9]{{1,2}}(?:,[0-9]{{1,2}}){{0,63}})\}}:{_N}", text)
    if not rows:
        raise ParseError(f"`nvidia-smi mig -lgipp` printed no placements: {excerpt(text)}")
    return {int(i): Placements(tuple(map(int, starts.split(","))), int(size)) for i, starts, size in rows}


def parse_instances(text: str) -> list[Instance]:
    """Parses `-lgi`. Its word for an empty list reads like an error, and comes with a failing exit status."""
    if "No GPU instances found" in text:
        return []
    rows = re.findall(rf"{_ROW}{_N} +{_N}:{_N} ", text, re.MULTILINE | re.ASCII)
    if not rows:
        raise ParseError(f"`nvidia-smi mig -lgi` printed no instances: {excerpt(text)}")
    return [Instance(int(gpu), name, *map(int, numbers)) for gpu, name, *numbers in rows]


def parse_created(text: str) -> dict[int, list[int]]:
    """Parses `-cgi` into compute instance ids by GPU instance id. The command can fail after making some."""
    created: dict[int, list[int]] = {int(i): [] for i in re.findall(rf"created GPU instance ID +{_N}", text)}
    for compute, gpu in re.findall(rf"created compute instance ID +{_N} on GPU +[0-9]+ GPU instance ID +{_N}", text):
        created.setdefault(int(gpu), []).append(int(compute))
    return created
