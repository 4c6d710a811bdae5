"""Every vendor whose hardware can be simulated."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from hami_plugin.host.processes import Answer
from hami_plugin.simulation.profiles import State
from hami_plugin.vendors.ascend import simulator as npu_smi
from hami_plugin.vendors.neuron import simulator as neuron_ls
from hami_plugin.vendors.nvidia import simulator as nvidia_smi

Program = Callable[[State, Sequence[str], str], Answer]  # takes the vendor's state, the arguments and stdin


class Simulated(NamedTuple):
    """One vendor's programs, files and faults."""

    programs: Mapping[str, Program]
    files: Callable[[State], dict[str, str]]
    faults: tuple[str, ...]
    libraries: tuple[str, ...] = ()  # limiters, which get placeholders
    logged_faults: tuple[str, ...] = ()  # how `log_line` wants them spelt
    log_line: Callable[[State, str], str | None] = lambda device, fault: None


SIMULATED = {
    "ascend": Simulated({"npu-smi": npu_smi.run}, npu_smi.files, npu_smi.FAULTS, ("libvnpu.so",)),
    "neuron": Simulated(
        {"neuron-ls": neuron_ls.run}, neuron_ls.files, neuron_ls.FAULTS, (), neuron_ls.LOGGED_FAULTS, neuron_ls.log_line
    ),
    "nvidia": Simulated(
        {
            "nvidia-smi": nvidia_smi.run,
            "nvidia-ctk": nvidia_smi.run_toolkit,
            "nvidia-container-cli": nvidia_smi.run_container_cli,
        },
        nvidia_smi.files,
        nvidia_smi.FAULTS,
        ("libvgpu.so",),
        ("xidN",),
        nvidia_smi.log_line,
    ),
}
