"""`neuron-ls` in a container. No runtime brings it along, so an image without it is judged by its device files."""

import re
from collections.abc import Iterator

from hami_plugin.host.system import pci_address
from hami_plugin.vendors.canary import AssignedDevice, Canary, CanaryOutput, CheckResult, SeenDevice
from hami_plugin.vendors.neuron import neuron_ls


class NeuronCanary(Canary):
    """Checks the device file, and the one core that the Neuron runtime is told of."""

    program = "neuron-ls"
    command = " || ".join(f"neuron-ls {' '.join(flags)}" for flags in neuron_ls.JSON_FLAGS)
    runtime_remedy = "check that the container runtime passes device files on; under DRA, switch CDI on in it"

    def seen_devices(self, answer: str) -> list[SeenDevice]:
        return [SeenDevice((pci_address(entry.bus_id or ""),), None) for entry in neuron_ls.parse_listing(answer)]

    def judge(self, assigned: AssignedDevice, output: CanaryOutput) -> Iterator[CheckResult]:
        files = sorted(name for name in output.device_files if re.fullmatch(r"/dev/neuron[0-9]+", name))
        if files != [own := f"/dev/neuron{assigned.number}"]:
            message = f"the container has {', '.join(files) or 'no device file'}, and the pod was assigned {own}"
            yield CheckResult("device", "failed", message, self.runtime_remedy)
        elif output.answer is None:
            message = f"the container has {own} alone; pass --image neuron=IMAGE for one that has neuron-ls to ask"
            yield CheckResult("device", "ok", message)
            yield self.judge_limit(assigned, output, SeenDevice((own,), None))
        else:
            yield from super().judge(assigned, output)

    def judge_limit(self, assigned: AssignedDevice, output: CanaryOutput, seen: SeenDevice) -> CheckResult:
        visible = output.env.get("NEURON_RT_VISIBLE_CORES", "")
        if not assigned.cores:
            return CheckResult("limit", "skipped", "it has the whole device")
        if visible.isdecimal():
            return CheckResult("limit", "ok", f"it is told to use core {visible} alone")
        remedy = "look for a webhook that sets that variable"
        return CheckResult("limit", "failed", f"it has one core, and NEURON_RT_VISIBLE_CORES is '{visible}'", remedy)
