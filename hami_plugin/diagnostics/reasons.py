"""The form of every answer that `why` gives."""

from collections.abc import Iterable
from typing import NamedTuple

FITS = "WouldFit"
OTHER = "NotADeviceProblem"
NOT_CHECKED = "NotChecked"
MOST_NODES = 20  # the search for nodes where a pod fits ends here


class Reason(NamedTuple):
    """Why one pod does not run, and what to do. `cause` is a stable word."""

    cause: str
    message: str
    remedy: str
    nodes: tuple[str, ...] = ()  # where the pod would fit
    not_checked: tuple[str, ...] = ()  # noun phrases, each for something that could change this answer
    scheduler_message: str = ""  # what the scheduler last said of the pod


def names(items: Iterable[str], most: int = 3) -> str:
    """Lists the first few distinct names, and counts the rest."""
    distinct = list(dict.fromkeys(items))
    return ", ".join(distinct[:most]) + (f" and {len(distinct) - most} more" if len(distinct) > most else "")
