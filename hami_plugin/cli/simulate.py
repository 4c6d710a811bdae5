"""`hami-plugin simulate`."""

import argparse
import re
from pathlib import Path

from hami_plugin.config.flags import Flags, Option, listed, text
from hami_plugin.config.options import folder
from hami_plugin.errors import ConfigError
from hami_plugin.simulation.machine import MOODS, TOOLS, Machine
from hami_plugin.simulation.profiles import PROFILES, SIMULATORS
from hami_plugin.text import excerpt

PROFILE = Option("profile", text, "", f"make the machine from these profiles, joined by +: {', '.join(PROFILES)}")
INSTALL: Option[Path | None] = Option(
    "install",
    folder,
    None,
    "write the machine's simulated vendor tools into this folder, as programs",
    placeholder="DIR",
)
FAULT: Option[tuple[str, ...]] = Option(
    "fault",
    listed(text),
    (),
    "give a device a fault, or clear it with the word ok; can be repeated",
    repeatable=True,
    placeholder="VENDOR:INDEX=FAULT",
)
MOOD: Option[tuple[str, ...]] = Option(
    "cli",
    listed(text),
    (),
    f"make a tool behave in one of these ways: {', '.join(MOODS)}; can be repeated",
    repeatable=True,
    placeholder="TOOL=BEHAVIOUR",
)
OPTIONS = (PROFILE, INSTALL, FAULT, MOOD)
EXAMPLE = "simulate /tmp/machine --profile a100 --fault nvidia:0=xid79"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "machine",
        type=folder,
        metavar="FOLDER",
        help="the machine's folder, which other commands then take as --simulate",
    )


def main(flags: Flags, given: argparse.Namespace) -> int:
    machine = Machine.create(given.machine, flags[PROFILE]) if flags[PROFILE] else Machine(given.machine)
    for request in flags[FAULT]:
        _set_fault(machine, request)
    for request in flags[MOOD]:
        tool, _, mood = request.partition("=")
        if tool not in TOOLS or mood not in MOODS:
            raise ConfigError(
                f"--cli {excerpt(request)} must be one of {', '.join(TOOLS)}, then = and one of {', '.join(MOODS)}"
            )
        machine.set_mood(tool, mood)
    if programs := flags[INSTALL]:
        machine.install(programs)
    print(f"{machine.folder} simulates {machine.read().get('profile')}.")
    return 0


def _set_fault(machine: Machine, request: str) -> None:
    match = re.fullmatch(r"(\w+):([0-9]{1,3})=(\w+)", request)
    state = machine.read()
    counts = {vendor: len(state[vendor]["devices"]) for vendor in SIMULATORS if vendor in state}
    if not match or int(match[2]) >= counts.get(match[1], 0):
        raise ConfigError(f"--fault {excerpt(request)} must be VENDOR:INDEX=FAULT, for a device of this machine")
    vendor = match[1]
    index = int(match[2])
    fault = match[3]
    if fault == "ok" or fault in SIMULATORS[vendor].faults:
        machine.set_fault(vendor, index, None if fault == "ok" else fault)
    elif not machine.log_fault(vendor, index, fault):
        kinds = ", ".join(["ok", *SIMULATORS[vendor].faults, *SIMULATORS[vendor].logged_faults])
        raise ConfigError(f"{vendor} has no fault {excerpt(fault)}; choose from {kinds}")
