"""Resets one chip with `npu-smi set -t reset`, where the hardware can reset it alone."""

from collections.abc import Iterable
from dataclasses import replace

from hami_plugin.errors import CommandError, Refusal
from hami_plugin.host.system import Host
from hami_plugin.vendors.ascend import commands, npu_smi
from hami_plugin.vendors.ascend.chips import Chip

_PATIENCE = 10  # the command waits until the chip has booted
_FABRIC_LINKS = ("HCCS", "SIO", "UB")
# The first question asks whether to reset at all. A second one is asked only if other chips would go down too.
_ANSWERS = "y\nn\n"
_NEVER_ALLOWED = (214, 217)  # the exit statuses for "not permitted" and "not supported"


def _arguments(chip: Chip) -> tuple[str, ...]:
    return "set", "-t", "reset", *chip.address, "-m", "1"  # in band, since the way through the BMC is closed to pods


def command(chip: Chip, chips: Iterable[Chip]) -> str:
    """Returns the command that resets a chip. Raises Refusal where other chips are known to go down with it."""
    if any(other.card == chip.card and other.key != chip.key for other in chips):
        raise Refusal("the other chip of its card would be reset too")
    if any(link.startswith(_FABRIC_LINKS) for link in chip.links.values()):
        raise Refusal("the chips that it is linked with would be disturbed too")
    return " ".join([npu_smi.TOOL.name, *_arguments(chip)])


async def reset(host: Host, chip: Chip) -> None:
    """Resets a chip, after checking that its address still leads to it and that it has no vNPUs."""
    if not chip.die_id or npu_smi.parse_board(await commands.query(host, chip, "board")).die_id != chip.die_id:
        raise Refusal(f"npu-smi does not confirm the die id of chip {chip.key}")
    # npu-smi checks this itself on the host, but not in a privileged container.
    has_vnpu_files = any(name.startswith("vdavinci") for name in host.list("/dev"))
    if has_vnpu_files and npu_smi.parse_vnpus(await commands.query(host, chip, "info-vnpu")):
        raise CommandError("a reset would destroy its vNPUs; destroy them first")
    answer = await host.run(replace(npu_smi.TOOL, patience=_PATIENCE), *_arguments(chip), stdin=_ANSWERS)
    if "reboot all devices" in answer.stdout:
        raise Refusal("npu-smi would reset other chips too")
    if answer.status != 0 or "successfully" not in answer.stdout:
        failure = Refusal if answer.status in _NEVER_ALLOWED else CommandError
        raise failure(f"`npu-smi {' '.join(_arguments(chip))}` failed: {answer.describe()}")
