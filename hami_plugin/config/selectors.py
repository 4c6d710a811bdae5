"""Kubernetes label selectors."""

from collections.abc import Mapping
from typing import NamedTuple

OPERATORS = ("in", "notin", "exists", "doesnotexist")


class Term(NamedTuple):
    """One requirement on one label."""

    key: str
    operator: str  # in lower case
    values: tuple[str, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        found = labels.get(self.key) in self.values if self.operator in ("in", "notin") else self.key in labels
        return found == (self.operator in ("in", "exists"))


def equalities(wanted: Mapping[str, object]) -> list[Term]:
    return [Term(key, "in", (str(value or "").strip(),)) for key, value in wanted.items()]
