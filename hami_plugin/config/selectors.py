"""Kubernetes label selectors."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

_KEY = r"[\w./-]+"
OPERATORS = ("in", "notin", "exists", "doesnotexist")


class Term(NamedTuple):
    """One requirement on one label."""

    key: str
    operator: str  # in lower case
    values: tuple[str, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        found = labels.get(self.key) in self.values if self.operator in ("in", "notin") else self.key in labels
        return found == (self.operator in ("in", "exists"))


def equalities(match_labels: Mapping[str, object]) -> list[Term]:
    return [Term(key, "in", (str(value or "").strip(),)) for key, value in match_labels.items()]


def parse(text: object) -> tuple[Term, ...]:
    """Parses a selector in kubectl's form: `a=b,c!=d,e in (f,g),h,!i`."""
    terms = []
    for part in re.findall(r"(?:[^,(]|\([^)]*\)?)+", str(text)):
        if match := re.fullmatch(rf"\s*({_KEY})\s*(==?|!=)\s*([\w.-]*)\s*", part):
            terms.append(Term(match[1], "notin" if match[2] == "!=" else "in", (match[3],)))
        elif match := re.fullmatch(rf"\s*({_KEY})\s+(in|notin)\s*\(([^)]*)\)\s*", part):
            terms.append(Term(match[1], match[2], tuple(value.strip() for value in match[3].split(","))))
        elif match := re.fullmatch(rf"\s*(!?)({_KEY})\s*", part):
            terms.append(Term(match[2], "doesnotexist" if match[1] else "exists"))
        else:
            raise ValueError("a label selector such as pool=training")
    return tuple(terms)


def match_all(terms: Iterable[Term], labels: Mapping[str, str]) -> bool:
    return all(term.matches(labels) for term in terms)
