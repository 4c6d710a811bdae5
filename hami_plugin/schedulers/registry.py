"""Every dialect that the daemon speaks."""

from collections.abc import Callable

from hami_plugin.config.flags import Flags, Option, one_of
from hami_plugin.description import CORDON
from hami_plugin.model import Terms
from hami_plugin.schedulers import hami, volcano
from hami_plugin.schedulers.dialect import Dialect

BY_CLAIMS = Terms(scheduled=True, by_claims=True)
DIALECTS: dict[str, Callable[[Flags], Dialect]] = {
    "hami": hami.dialect,
    "volcano": volcano.dialect,
    "none": lambda flags: Dialect("none", {}),
    "dra": lambda flags: Dialect("dra", {}, usual_terms=BY_CLAIMS),
}
SCHEDULER = Option("scheduler", one_of(*DIALECTS), "hami", "who picks the devices: hami, volcano, none or dra")
CORDON_KEYS = (CORDON, hami.CORDON)
OPTIONS = (SCHEDULER, hami.REGISTER_FORMAT, hami.FAULT_TAINT)


def chosen(flags: Flags) -> Dialect:
    return DIALECTS[flags[SCHEDULER]](flags)
