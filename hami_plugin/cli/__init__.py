"""The command line. Each command is a module, loaded only when it is run."""

import argparse
import importlib
import os
import sys
import textwrap
from collections.abc import Collection, Sequence

from hami_plugin import __version__
from hami_plugin.config.flags import Flags
from hami_plugin.errors import PluginError
from hami_plugin.telemetry import logs
from hami_plugin.text import printable

COMMANDS = {
    "run": "run the daemon that offers this node's devices to Kubernetes",
    "discover": "show this machine's devices, and what the daemon would advertise",
    "inspect": "show the devices of nodes, the pods that hold them, and their faults",
    "why": "explain why a pod that asks for a device is Pending or has failed",
    "capacity": "show the free capacity of each model, and the nodes on which a request fits",
    "top": "show how much of its share of a device each container uses",
    "bill": "print device-hours by namespace for a period, from Prometheus",
    "verify": "run test pods on nodes, and check the devices and limits that they get",
    "cordon": "keep new pods off one device; its running pods stay",
    "uncordon": "let new pods use a cordoned device again",
    "drain": "cordon one device, and evict only its pods",
    "doctor": "check that this node has what the daemon needs",
    "config": "show each effective setting and where it came from",
    "cleanup": "remove what the daemon wrote on the Node, or retire a device",
    "clear-fault": "clear a fault that the kernel logged, after you have reset the device",
    "simulate": "make a simulated machine, or give it faults",
    "demo": "watch the daemon share simulated hardware",
    "completion": "print a script for shell completion",
}


class _HelpFormatter(argparse.HelpFormatter):
    """Wraps help between words only, so that a path or a flag's name stays in one piece."""

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return textwrap.indent("\n".join(self._split_lines(text, width - len(indent))), indent)


def _add_command(parser: argparse.ArgumentParser, name: str, program: str, hide_shared: bool) -> None:
    module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    shared = getattr(module, "SHARED", ())
    if hasattr(module, "add_arguments"):
        module.add_arguments(parser)
    for option in module.OPTIONS:
        option.add_to(parser, hidden=hide_shared and option in shared)
    also = f" It also takes the flags of `{program} run`, and must be given those that the daemon has."
    parser.epilog = f"Example: `{program} {module.EXAMPLE}`.{also if shared else ''}"
    parser.set_defaults(module=module, program=program)


def build_parser(program: str, loaded: Collection[str], hide_shared: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        program,
        description="A Kubernetes device plugin and DRA driver that shares GPUs and NPUs among pods.",
        formatter_class=_HelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"hami-plugin {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=False, formatter_class=_HelpFormatter
        )
        if name in loaded:
            _add_command(command, name, program, hide_shared)
    return parser


def main(arguments: Sequence[str] | None = None, program: str = "hami-plugin") -> int:
    """Exits with 0 when all is well, 1 when a fault was found, and 2 when the command could not do its job."""
    arguments = sys.argv[1:] if arguments is None else arguments
    given = build_parser(program, arguments[:1]).parse_args(arguments)
    module = given.module
    logs.set_up("warning")
    try:
        status: int = module.main(Flags(module.OPTIONS, vars(given), os.environ), given)
        sys.stdout.flush()
        return status
    except PluginError as error:
        print(f"{program}: {printable(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except MemoryError:
        pass  # reported below, once the traceback has let go of what was read
    print(f"{program}: out of memory; allow it more, or give it fewer nodes and pods at a time", file=sys.stderr)
    return 2


def kubectl_main() -> int:
    return main(program="kubectl hami")
