"""`hami-plugin config`."""

import argparse
import sys

from hami_plugin.cli import machine
from hami_plugin.cli.output import OUTPUT, print_json, shown, table
from hami_plugin.config.flags import Flags
from hami_plugin.node.configured import ConfiguredVendor
from hami_plugin.text import printable
from hami_plugin.vendors.api import DetectsSettings, SuggestsConfig

OPTIONS = (OUTPUT, machine.NODE_LABELS, *machine.OPTIONS)
SHARED = machine.OPTIONS
EXAMPLE = "config --config-file device-config.yaml"
_MOST_REASONS = 3  # `discover` lists them all


def main(flags: Flags, given: argparse.Namespace) -> int:
    with machine.open_host(flags) as host:
        vendors = machine.configured(flags, host)
        found = machine.survey(flags, vendors)
        detected = [
            (vendor.name, *setting)
            for vendor in (configured.vendor for configured in vendors if found.inventories[configured.name].devices)
            if isinstance(vendor, DetectsSettings)
            for setting in vendor.detected()
        ]
    suggesting = [configured.vendor for configured in vendors if isinstance(configured.vendor, SuggestsConfig)]
    additions = {vendor.name: text for vendor in suggesting if (text := vendor.config_to_add())}
    in_force = [configured for configured in vendors if configured.sources is not None]
    settings = [(configured.name, *effective) for configured in in_force for effective in configured.view.effective]
    settings += detected
    settings += [("flag", option.name, flags[option], flags.origin(option) or "default") for option in machine.OPTIONS]
    errors = _errors(vendors, found)
    warnings = [f"{configured.name}: {warning}" for configured in vendors for warning in configured.view.warnings]
    warnings += [
        f"{problem.vendor}: {problem.message}" for problem in found.problems if problem.code == "ConfigWarning"
    ]
    warnings = list(dict.fromkeys(warnings))
    if flags[OUTPUT] == "json":
        named = [dict(zip(("scope", "key", "value", "origin"), row, strict=True)) for row in settings]
        print_json({"settings": named, "warnings": warnings, "errors": errors, "additions": additions})
    else:
        rows = ((scope, key, origin, shown(value)) for scope, key, value, origin in settings)
        print(table(("SCOPE", "KEY", "ORIGIN", "VALUE"), rows, wide=flags[OUTPUT] == "wide"))
        for name, text in additions.items():
            print(f"\n# {name}: put this in the scheduler's device-config.yaml, in place of any entry of the same name")
            print("\n".join(map(printable, text.splitlines())))
        for line in (*(f"warning: {warning}" for warning in warnings), *(f"error: {error}" for error in errors)):
            print(printable(line), file=sys.stderr)
    return 1 if errors else 0


def _errors(vendors: list[ConfiguredVendor], found: machine.Survey) -> list[str]:
    """Lists what is wrong with the files, and with what they make of this machine's devices, if it has any."""
    errors = {configured.name: configured.error for configured in vendors if configured.error}
    for problem in found.config_errors:
        errors.setdefault(problem.vendor or "node", problem.message)
    if found.offers_nothing:
        for vendor, inventory in found.inventories.items():
            if inventory.devices:
                reasons = "; ".join(problem.message for problem in inventory.problems[:_MOST_REASONS])
                errors.setdefault(vendor, f"with this config, none of the devices would be offered to pods: {reasons}")
    return [f"{vendor}: {error}" for vendor, error in errors.items()]
