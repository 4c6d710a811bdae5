"""Runs `npu-smi` on one chip, in whichever form the chip takes."""

from hami_plugin.errors import CommandError
from hami_plugin.host.processes import Answer
from hami_plugin.host.system import Host
from hami_plugin.vendors.ascend import npu_smi
from hami_plugin.vendors.ascend.chips import Chip


async def run(host: Host, chip: Chip, verb: str, kind: str, *more: str, stdin: str = "") -> Answer:
    """Runs the command. Raises CommandError for a refusal, whatever its exit status."""

    async def attempt(*address: str) -> Answer:
        answer = await host.run(npu_smi.TOOL, verb, "-t", kind, *address, *more, stdin=stdin)
        npu_smi.raise_known_failure(answer.stdout + answer.stderr)
        return answer

    try:
        return await attempt(*chip.address)
    except npu_smi.ChipIdRefused:
        return await attempt("-i", str(chip.card))


async def query(host: Host, chip: Chip, kind: str) -> str:
    answer = await run(host, chip, "info", kind)
    if answer.status != 0:
        raise CommandError(f"`npu-smi info -t {kind} {' '.join(chip.address)}` failed: {answer.describe()}")
    return answer.stdout
