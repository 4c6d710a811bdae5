"""`hami-plugin uncordon`. It also takes the device off HAMi's own list."""

import argparse

from hami_plugin.cli import cordon
from hami_plugin.config.flags import Flags

OPTIONS = cordon.OPTIONS
EXAMPLE = "uncordon gpu-7 3"
add_arguments = cordon.add_arguments


def main(flags: Flags, given: argparse.Namespace) -> int:
    return cordon.change(flags, given, close=False)
