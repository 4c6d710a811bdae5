"""The kubelet's record of the claims that it has asked DRA drivers to prepare. It is only ever read."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from hami_plugin.errors import ParseError
from hami_plugin.text import load_json

FILE_NAME = "dra_manager_state"


class KubeletClaim(NamedTuple):
    """One driver's part of a claim. The claim's pods cannot end until that driver has unprepared it."""

    uid: str
    key: str
    driver: str
    pod_uids: frozenset[str]
    prepared: bool  # false while the driver has refused it or has not answered
    cdi_ids: tuple[str, ...]


def read_claims(kubelet_dir: Path) -> list[KubeletClaim]:
    """Returns the claims in the checkpoint, or none if it is missing or of an unknown form."""
    with contextlib.suppress(OSError, ParseError, TypeError, KeyError, AttributeError):
        envelope = load_json((kubelet_dir / FILE_NAME).read_bytes(), FILE_NAME)
        return [
            KubeletClaim(
                uid=str(claim["ClaimUID"]),
                key=f"{claim['Namespace']}/{claim['ClaimName']}",
                driver=driver,
                pod_uids=frozenset(claim["PodUIDs"] or ()),
                prepared=bool(state["Devices"]),
                cdi_ids=tuple(str(i) for device in state["Devices"] or () for i in device["CDIDeviceIDs"] or ()),
            )
            for claim in load_json(envelope["Data"], FILE_NAME)["ClaimInfoStateList"] or ()
            for driver, state in claim["DriverState"].items()
        ]
    return []
