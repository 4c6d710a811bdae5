"""Prints each measure as it comes, and counts the targets that were missed."""

missed = []


def row(measure, value, target="", holds=None):
    verdict = "" if holds is None else "holds" if holds else "MISSED"
    if holds is False:
        missed.append(measure)
    print(f"| {measure} | {value} | {target} | {verdict} |", flush=True)
