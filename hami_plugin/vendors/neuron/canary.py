"""Checks a Neuron container by its device files, and with `neuron-ls` if the image has it. No runtime mounts that."""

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
    program_folders = ("/opt/aws/neuron/bin",)
    variable_prefixes = ("NEURON_",)

    def seen_devices(self, answer: str) -> list[SeenDevice]:
        return [SeenDevice((pci_address(entry.bus_id or ""),), None) for entry in neuron_ls.parse_listing(answer)]

    def judge(self, assigned: AssignedDevice, output: CanaryOutput) -> Iterator[CheckResult]:
        files = sorted(name for name in output.device_files if re.fullmatch(r"/dev/neuron[0-9]+", name))
        if files != [own := f"/dev/neuron{assigned.number}"]:
            message = f"the container has {', '.join(files) or 'no device file'}, and the pod was assigned {own}"
            yield CheckResult("device", "failed", message, self.runtime_remedy)
        elif output.answer is None:
            yield CheckResult("device", "ok", "the container has only the assigned device's file")
            remedy = "pass --image neuron=IMAGE with an image that has neuron-ls"
            yield CheckResult("driver", "skipped", "the image has no neuron-ls to ask the driver with", remedy)
            if assigned.cores:
                yield self.judge_limit(assigned, output, SeenDevice((own,), None))
        else:
            yield from super().judge(assigned, output)

    def judge_limit(self, assigned: AssignedDevice, output: CanaryOutput, seen: SeenDevice) -> CheckResult:
        visible = output.env.get("NEURON_RT_VISIBLE_CORES", "")
        if visible.isdecimal():
            return CheckResult("limit", "ok", "the Neuron runtime is told to use only one core")
        remedy = "look for a webhook that sets that variable"
        return CheckResult("limit", "failed", f"it has one core, and NEURON_RT_VISIBLE_CORES is '{visible}'", remedy)
