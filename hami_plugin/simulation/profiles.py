"""Finds each vendor's simulator, and builds machines from their profiles.

The simulators are found by their place, `vendors/NAME/simulator.py`. The vendor registry would load the whole daemon
for each call of a simulated CLI.
"""

import importlib
import importlib.util
import pkgutil

from hami_plugin import vendors
from hami_plugin.errors import ConfigError
from hami_plugin.text import excerpt
from hami_plugin.vendors.simulator import Simulator, State

SIMULATORS: dict[str, Simulator] = {
    folder.name: importlib.import_module(module).SIMULATOR
    for folder in pkgutil.iter_modules(vendors.__path__)
    if folder.ispkg and importlib.util.find_spec(module := f"{vendors.__name__}.{folder.name}.simulator")
}
_MIXED = "mixed"
PROFILES = [*(name for simulator in SIMULATORS.values() for name in simulator.profiles), _MIXED]


def build(names: str) -> State:
    """Returns each vendor's state for profile names that are joined with `+`."""
    state: State = {}
    for name in names.lower().split("+"):
        if name not in PROFILES:
            raise ConfigError(f"there is no simulated profile {excerpt(name)}; choose from {', '.join(PROFILES)}")
        for vendor, simulator in SIMULATORS.items():
            if make := simulator.profiles.get(simulator.usual_profile if name == _MIXED else name):
                if vendor in state:
                    raise ConfigError(f"{excerpt(names)} has two profiles of one vendor; keep one")
                state[vendor] = make()
    return state
