"""Seeded property tests: round trips hold, and any input gives a value or a named error."""

import contextlib
import json
import signal
import tempfile
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hami_plugin.config.flags import Flags
from hami_plugin.config.sources import Source
from hami_plugin.config.view import ConfigView
from hami_plugin.errors import PluginError
from hami_plugin.kube.kubelet import checkpoint
from hami_plugin.model.allocation import Share
from hami_plugin.model.devices import Device, Resource, UnitKind
from hami_plugin.model.pods import Pod, quantity
from hami_plugin.model.scheduling import SchedulerCapabilities
from hami_plugin.schedulers import handshake, registers, segments
from hami_plugin.schedulers.registers import Registered
from hami_plugin.simulation.machine import Machine
from hami_plugin.text import printable
from hami_plugin.vendors.amd import amd_smi, kfd, masks
from hami_plugin.vendors.ascend import config as ascend_config
from hami_plugin.vendors.ascend import npu_smi
from hami_plugin.vendors.ascend.scheduling import with_templates
from hami_plugin.vendors.matrix import parse_matrix
from hami_plugin.vendors.neuron import neuron_ls
from hami_plugin.vendors.neuron.scheduling import read_assignment
from hami_plugin.vendors.nvidia import config as nvidia_config
from hami_plugin.vendors.nvidia import mig_cli, nvidia_smi
from hami_plugin.vendors.nvidia.scheduling import MIG_ALLOCATIONS, with_mig_placements
from tests.config.test_config import CLEAN
from tests.support.pods import CORE, pod, segment

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
OFFER = Resource("any", CORE, "W", (Device("any", "a", 0, "", 2),), True, UnitKind.CORE)
SEGMENTS = segments.decode("a,W,1,1:;")


def _outputs():
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine.create(Path(folder), "310p3-duo+inf1.6xlarge+a100-single+strix-halo")
        with machine.edit() as state:
            state["ascend"]["devices"][0]["vnpus"] = [{"id": 1, "container": "0", "status": 0, "template": "vir01"}]
        commands = ["nvidia-smi -mig 1", "nvidia-smi mig -cgi 19 -C", *(each for each, _ in COMMANDS.values())]
        return {command: machine.call(command.split()[0], command.split()[1:]).stdout for command in commands}


def _config(read, per_node):
    return lambda text: read(ConfigView([Source("file", per_node, text)], Flags(), "n", {}))


def _annotation(read, key, found):
    return lambda text: read(OFFER, Pod.parse(pod("p", {CORE: 2}, annotations={key: text})), list(found))


def _nvidia(view):
    return nvidia_config.read_settings(view, SchedulerCapabilities(scheduled=True))


COMMANDS = {
    "npu-info": ("npu-smi info", npu_smi.parse_info),
    "npu-map": ("npu-smi info -m", npu_smi.parse_map),
    "npu-board": ("npu-smi info -t board -i 2 -c 0", npu_smi.parse_board),
    "npu-remap": ("npu-smi info -t phyid-remap -p 1", npu_smi.parse_remap),
    "npu-topo": ("npu-smi info -t topo", npu_smi.parse_topology),
    "npu-templates": ("npu-smi info -t template-info -i 2", npu_smi.parse_templates),
    "npu-vnpus": ("npu-smi info -t info-vnpu -i 2 -c 0", npu_smi.parse_vnpus),
    "neuron-ls": ("neuron-ls --json-output", neuron_ls.parse_listing),
    "gpu-query": ("nvidia-smi --query-gpu=index,uuid", lambda text: nvidia_smi.parse_table(text, ["index", "uuid"])),
    "gpu-list": ("nvidia-smi -L", nvidia_smi.parse_list),
    "gpu-xml": ("nvidia-smi -q -x", nvidia_smi.parse_details),
    "gpu-topo": ("nvidia-smi topo -m", lambda text: parse_matrix(text, "GPU")),
    "mig-profiles": ("nvidia-smi mig -lgip", mig_cli.parse_profiles),
    "mig-placements": ("nvidia-smi mig -lgipp", mig_cli.parse_placements),
    "mig-instances": ("nvidia-smi mig -lgi", mig_cli.parse_instances),
    "mig-created": ("nvidia-smi mig -cgi 14 -C", mig_cli.parse_created),
    "amd-list": ("amd-smi list --json", amd_smi.parse_list),
    "amd-static": ("amd-smi static --json", amd_smi.parse_static),
    "amd-metric": ("amd-smi metric --json", amd_smi.parse_metric),
    "amd-process": ("amd-smi process --json", amd_smi.parse_processes),
}
OUTPUTS = _outputs()
PARSERS = {name: (OUTPUTS[command], parse) for name, (command, parse) in COMMANDS.items()} | {
    "register-json": ('[{"id":"a","count":4,"health":true,"custominfo":{"NetworkID":1}}]', registers.decode_either),
    "register-legacy": ("a,10,100,100,NVIDIA A10,0,true,1,mig:", registers.decode_either),
    "register-volcano": ("a,10,100,NVIDIA A10,true,hami-core:", registers.decode_volcano),
    "segments": ("a,W,1,2:b,W,3,4:;;c,W,5,6:;", segments.decode),
    "lock": ("2026-01-01T00:00:00+08:00,ns,pod", handshake.parse_lock),
    "stamp": ("Requesting_2026.01.01 00:00:00", handshake.stamp),
    "quantity": ("1.5Gi", quantity),
    "templates": ('[{"UUID":"a","temp":"vir01"}]', _annotation(with_templates, "huawei.com/W", SEGMENTS)),
    "mig": (
        '[{"containerIndex":0,"gpuUUID":"a"}]',
        _annotation(with_mig_placements, MIG_ALLOCATIONS, SEGMENTS),
    ),
    "kfd-node": (
        "simd_count 8\nsimd_per_cu 4\nlocation_id 1280\ndrm_render_minor 128",
        lambda text: kfd.parse_node(1, text),
    ),
    "cu-mask": ("0:0-75,80;1:3-9", masks.decode),
    "neuron-ids": ("2,3", _annotation(read_assignment, "AWS_NEURON_IDS", [])),
    "checkpoint": (
        json.dumps(
            {
                "Data": {
                    "PodDeviceEntries": [
                        {"PodUID": "u", "ContainerName": "c", "ResourceName": "r", "DeviceIDs": {"0": ["a"]}}
                    ]
                }
            }
        ),
        lambda text: checkpoint.parse(text.encode()),
    ),
    "vnpus": (CLEAN, _config(ascend_config.read_settings, False)),
    "nodes": (
        "nodes: [{name: n, physicalIds: {0/0: 1}, filterDevices: {index: [1]}}]",
        _config(ascend_config.read_settings, True),
    ),
    "nvidia": (
        "nvidia: {deviceSplitCount: 4, migProfileAllowlist: [{models: [A], profiles: [b]}]}",
        _config(_nvidia, False),
    ),
    "nodeconfig": (
        '{"nodeconfig": [{"matchLabels": {"a": "b"}}, {"name": "n", "devicesplitcount": 2}]}',
        _config(_nvidia, True),
    ),
}
splinters = st.one_of(
    st.binary(max_size=20).map(lambda data: data.decode(errors="replace")),
    st.sampled_from(
        [*'|,:;[]{}"\n -/&*', "null", "1e999", "-1", "9" * 5000, "\u0663", "NaN", "[]", "{}", "true", "\x00"]
    ),
)


@pytest.mark.parametrize("name", PARSERS)
def test_each_sample_is_one_that_its_parser_reads(name):
    text, parse = PARSERS[name]
    assert parse(text)


@seeded
@given(
    edits=st.lists(st.tuples(st.floats(0, 1), st.integers(0, 30), splinters), min_size=1, max_size=4),
    alone=st.booleans(),
)
def test_any_input_gives_a_value_or_a_named_error(edits, alone):
    for sample, parse in PARSERS.values():
        text = "" if alone else sample
        for where, length, splinter in edits:
            start = int(where * len(text))
            text = text[:start] + splinter + text[start + length :]
        with contextlib.suppress(PluginError):
            parse(text)


@pytest.mark.parametrize("name", PARSERS)
def test_large_inputs_take_bounded_time_and_memory(name):
    """The limits are far from the usual cost; only quadratic or exponential work meets them."""

    def stuck(number, frame):
        raise AssertionError(f"{name} does not end")

    sample, parse = PARSERS[name]
    fillers = [*"[| 0,:-\n", "1 / ", "GPU0 ", "NPU0 ", "<a>", "dcmi mod", sample, sample.splitlines()[-1]]
    previous = signal.signal(signal.SIGVTALRM, stuck)
    try:
        for filler in fillers:
            large = sample[: len(sample) // 2] + filler * (100_000 // len(filler))
            signal.setitimer(signal.ITIMER_VIRTUAL, 10)
            tracemalloc.start()
            with contextlib.suppress(PluginError):
                parse(large)
            assert tracemalloc.get_traced_memory()[1] < 400 * len(large)
            tracemalloc.stop()
    finally:
        tracemalloc.stop()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


words, amounts = st.text("abcGPU-09 ", min_size=1, max_size=12), st.integers(0, 2**31 - 1)
devices = st.lists(
    st.builds(Registered, words, amounts, amounts, amounts, words, st.booleans(), amounts, amounts, words)
)


@seeded
@given(devices)
def test_registers_round_trip(listed):
    assert registers.decode_either(registers.encode_json(listed)) == listed
    assert registers.decode_either(registers.encode_legacy(listed)) == listed
    back = registers.decode_volcano(registers.encode_volcano(listed))
    assert [(d.id, d.count, d.memory, d.type, d.healthy, d.mode) for d in back] == [
        (d.id, d.count, d.memory, d.type, d.healthy, d.mode) for d in listed
    ]


@seeded
@given(st.lists(st.lists(st.tuples(words, amounts, amounts), max_size=3), max_size=5), st.integers(0, 5))
def test_segments_round_trip_and_are_consumed_in_place(containers, through):
    text = "".join(segment("W", *shares) + ";" for shares in containers)
    wanted = [(i, tuple(Share(*each) for each in shares)) for i, shares in enumerate(containers) if shares]
    assert segments.decode(text) == wanted
    assert segments.decode(segments.consume(text, through)) == [each for each in wanted if each[0] > through]


@seeded
@given(st.text())
def test_any_text_is_made_printable(text):
    assert printable(text).isprintable()
