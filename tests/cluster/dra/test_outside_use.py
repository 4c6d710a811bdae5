"""Use from the driver's listing under DRA, with the real PIDs of containers."""

import pytest

from tests.cluster.outside_use import check
from tests.support.claims import GPUS, NEURONS, NPUS, request


@pytest.mark.parametrize(
    ("vendor", "profile", "driver", "share"),
    [
        ("nvidia", "pcie", GPUS, {"memory": "3000Mi", "cores": 10}),
        ("ascend", "910b3", NPUS, {"memory": "16Gi"}),
        ("neuron", "inf2.24xlarge", NEURONS, {"cores": 1}),
    ],
)
def test_claims(dra, vendor, profile, driver, share):
    daemon = dra.start(profile)
    dra.run("greedy", request(driver, **share))
    dra.run("whole", request(driver))
    # On Neuron the driver cannot tell apart two containers that run on one device.
    elsewhere = {"selector": f"device.attributes['{driver}'].deviceId == 3"} if vendor == "neuron" else {}
    dra.run("honest", request(driver, **share, **elsewhere))
    check(dra.node, daemon, vendor)
