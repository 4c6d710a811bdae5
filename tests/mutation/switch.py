"""What instrumented code calls. Daemons are processes of their own, so it goes by the environment and by files."""

import contextlib
import functools
import os

REMOVED = "MUTATE_REMOVED"  # the name of the guard that is switched off
RECORD = "MUTATE_RECORD"  # the file that gets the name of each guard that acts


@functools.cache
def _record(file, name):
    with open(file, "a") as record:
        print(name, file=record)


def _is_removed(name):
    if file := os.environ.get(RECORD):
        _record(file, name)
    return os.environ.get(REMOVED) == name


def condition(name, value, without):
    """Returns the condition's value, or `without` if this guard is removed."""
    return without if bool(value) != without and _is_removed(name) else value


def lock(name, manager):
    return contextlib.nullcontext() if _is_removed(name) else manager
