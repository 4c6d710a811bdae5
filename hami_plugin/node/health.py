"""Turns a series of probes into health that neither flaps nor hides a fault."""

from collections.abc import Mapping

from hami_plugin.model.faults import Fault, Remedy, worst

GOOD_PROBES_TO_RECOVER = 3
FAILED_PROBES_TOLERATED = 3


class Health:
    """Invariant: a fault counts from the first probe that shows it until three in a row do not.

    A probe that fails changes nothing three times over; after that every device is faulty until one works.
    """

    def __init__(self, faults: Mapping[str, Fault]) -> None:
        self._faults = dict(faults)
        self._good: dict[str, int] = {}
        self._failures = 0
        self._blind: Fault | None = None
        self._proven = False

    @property
    def faults(self) -> dict[str, Fault]:
        return dict(self._faults)

    @property
    def recovering(self) -> bool:
        return bool(self._good)

    def fault(self, key: str) -> Fault | None:
        return self._faults.get(key) or self._blind

    def rename(self, ids: Mapping[str, str]) -> None:
        """Moves remembered faults from the keys that earlier releases stored to the devices' ids."""
        self._faults = {ids.get(key, key): fault for key, fault in self._faults.items()}

    def observe(self, probe: Mapping[str, Fault | None]) -> None:
        """Takes in a probe's faults by device id. Remembered faults stand in only until the first probe that works."""
        before = {key: self.fault(key) if self._proven else None for key in probe}
        self._good = {key: self._good.get(key, 0) + 1 for key, fault in probe.items() if before[key] and not fault}
        self._good = {key: count for key, count in self._good.items() if count < GOOD_PROBES_TO_RECOVER}
        self._faults = {key: fault for key in probe if (fault := before[key] if key in self._good else probe[key])}
        self._failures = 0
        self._blind = None
        self._proven = True

    def add_faults(self, faults: Mapping[str, Fault]) -> bool:
        """Takes in faults that are learnt between two probes, and returns whether any is new or worse."""
        news = {
            key: fault
            for key, fault in faults.items()
            if key in self._good or worst(self._faults.get(key), fault) != self._faults.get(key)
        }
        self._faults |= news
        self._good = {key: count for key, count in self._good.items() if key not in news}
        return bool(news)

    def miss(self, cause: str) -> None:
        self._good.clear()
        self._failures += 1
        if self._failures > FAILED_PROBES_TOLERATED:
            self._blind = self._blind or Fault(f"its health cannot be read: {cause}", Remedy.NONE, from_device=False)
