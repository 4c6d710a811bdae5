"""`hami-plugin completion`."""

import argparse

import shtab

from hami_plugin import cli
from hami_plugin.config.flags import Flags

OPTIONS = ()
EXAMPLE = "completion bash > /etc/bash_completion.d/hami-plugin"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh"), help="the shell to complete for")


def main(flags: Flags, given: argparse.Namespace) -> int:
    program = given.program.replace(" ", "-")
    print(shtab.complete(cli.build_parser(program, cli.COMMANDS, hide_shared=False), given.shell))
    return 0
