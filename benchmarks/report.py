"""Prints each measure as it comes, and counts the targets that were missed."""

missed = []


def row(measure, value, target="", allocations=None):
    verdict = "" if allocations is None else "holds" if allocations else "MISSED"
    if allocations is False:
        missed.append(measure)
    print(f"| {measure} | {value} | {target} | {verdict} |", flush=True)
