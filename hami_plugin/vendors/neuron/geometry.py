"""Decides whether a listing is a geometry that may be advertised.

The scheduler derives every core's number from two capacities, so one wrong figure misplaces them all.
"""

from collections.abc import Sequence

from hami_plugin.model.devices import Shape
from hami_plugin.vendors.neuron.neuron_ls import Entry


def flaw(entries: Sequence[Entry]) -> str | None:
    """Says why the listing may not be advertised, or returns None."""
    indexes = [entry.index for entry in entries]
    if len(set(indexes)) < len(indexes):
        return "a device index is listed twice"
    if coreless := [entry.index for entry in entries if not entry.cores]:
        return f"devices {coreless} report zero cores"
    if len({entry.cores for entry in entries}) > 1:
        counts = ", ".join(f"device {entry.index} has {entry.cores}" for entry in entries)
        return f"the devices disagree on their core count ({counts})"
    if missing := sorted(set(range(max(indexes))) - set(indexes)):
        return f"the device indexes have a gap: {missing[:32]} are missing"
    for entry in entries:
        first = entry.index * entry.cores
        if entry.core_ids is not None and sorted(entry.core_ids) != list(range(first, first + entry.cores)):
            return f"the core ids do not divide evenly among the devices (device {entry.index} has {entry.core_ids})"
    return None


def shape(entries: Sequence[Entry]) -> Shape:
    """Returns which sets of devices work together: aligned blocks on a torus, and any run elsewhere."""
    on_torus = len(entries) > 5 and all(len(entry.connected_to or ()) == 4 for entry in entries)
    return Shape.ALIGNED_RUN if on_torus else Shape.RUN
