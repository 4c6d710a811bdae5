"""The opaque parameters of upstream drivers, and the room that their attributes take in a slice."""

import pytest

from hami_plugin.errors import ParseError, Refusal
from hami_plugin.vendors.nvidia import mig_cli
from hami_plugin.vendors.registry import dra_profiles
from tests.support.claims import GPUS
from tests.support.pods import cards

CARDS, INSTANCES = dra_profiles("nvidia")
(CHIPS,) = dra_profiles("ascend")
SLICING = {"strategy": "TimeSlicing"}


@pytest.mark.parametrize(
    ("driver", "parameters", "is_honoured"),
    [
        (CARDS, {"kind": "GpuConfig"}, True),
        (CARDS, {"kind": "GpuConfig", "sharing": SLICING | {"timeSlicingConfig": {"interval": "Default"}}}, True),
        (CARDS, {"kind": "GpuConfig", "sharing": SLICING | {"timeSlicingConfig": {"interval": "Short"}}}, False),
        (CARDS, {"kind": "LaterConfig"}, False),
        (INSTANCES, {"kind": "MigDeviceConfig", "sharing": SLICING}, True),
        (CHIPS, {"kind": "NpuConfig", "vnpuSpec": {"templateName": ""}}, True),
        (CHIPS, {"kind": "NpuConfig", "sharing": SLICING}, False),
    ],
)
def test_only_parameters_that_ask_for_what_is_given_pass_without_a_warning(driver, parameters, is_honoured):
    assert driver.honours(parameters, []) is is_honoured


@pytest.mark.parametrize(
    ("driver", "parameters", "words"),
    [
        (CARDS, {"kind": "GpuConfig", "sharing": {"strategy": "MPS"}}, "runs no MPS"),
        (CARDS, {"kind": "GpuConfig", "sharing": {"mpsConfig": {"defaultActiveThreadPercentage": 5}}}, "runs no MPS"),
        (CARDS, {"kind": "GpuConfig", "sharing": "TimeSlicing"}, "remove the parameters"),
        (CARDS, {"kind": "VfioDeviceConfig"}, "VFIO"),
        (INSTANCES, {"kind": "MigDeviceConfig", "sharing": {"strategy": "MPS"}}, "runs no MPS"),
        (CHIPS, {"kind": "NpuConfig", "vnpuSpec": {"templateName": "vir02"}}, "vir02"),
    ],
)
def test_parameters_that_ask_for_another_device_or_for_limits_are_refused(driver, parameters, words):
    with pytest.raises(Refusal, match=words):
        driver.honours(parameters, [])


def test_a_card_has_no_more_attributes_and_capacities_than_the_api_server_takes(dra):
    node = dra("a100", GPUS)
    node.serve()
    card = next(device for device in node.published().values() if "uuid" in device["attributes"])
    names = {*card["attributes"], *card["capacity"], "resource.kubernetes.io/pcieRoot"}
    assert {"gpu.nvidia.com/type", "gpu.nvidia.com/memory", "resource.kubernetes.io/pciBusID"} <= names
    assert len(names) <= 32


def test_a_mig_instance_is_offered_even_if_its_multiprocessors_cannot_be_read(bench, monkeypatch):
    def unreadable(text):
        raise ParseError("no profiles")

    monkeypatch.setattr(mig_cli, "parse_profiles", unreadable)
    node = bench("a100", scheduler="dra")
    card = cards(node.machine)[0]
    node.machine.call("nvidia-smi", ["-i", card, "-mig", "1"])
    node.machine.call("nvidia-smi", ["mig", "-i", card, "-cgi", "9:0", "-C"])
    (instance,) = [device for device in node.scan().devices if device.parent]
    assert INSTANCES.device_name(instance, 0) == "gpu-0-mig-3g20gb-9-0"
    assert not any("not offered" in message for message in node.problems.values())
