"""Prints each measure as it comes, and counts the targets that were missed."""

import sys

SMALL = "--small" in sys.argv  # a run that only shows that the benchmarks work, and whose figures mean nothing
missed = []


def size(full, small):
    return small if SMALL else full


def row(measure, value, target="", holds=None):
    verdict = "" if holds is None or SMALL else "holds" if holds else "MISSED"
    if verdict == "MISSED":
        missed.append(measure)
    print(f"| {measure} | {value} | {target} | {verdict} |", flush=True)
