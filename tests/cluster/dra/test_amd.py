"""Claims in the shapes of ROCm's DRA driver, under the stock scheduler."""

from tests.cluster.test_amd import gpu_files, showing_dri
from tests.support.amd import DRIVER
from tests.support.claims import request, user
from tests.support.pods import pod

ATTRIBUTES, CAPACITY = f"device.attributes['{DRIVER}']", f"device.capacity['{DRIVER}']"


def showing(name):
    return showing_dri(pod(name, user(name)))["spec"]["containers"]


def test_claims_get_a_whole_card_and_two_partitions_of_one_card(dra):
    dra.start("mi300x-mixed")
    large = f"{ATTRIBUTES}.deviceID == '0x74a1' && {CAPACITY}.computeUnits.isGreaterThan(quantity('300'))"
    card = dra.run("card", request(DRIVER, selector=large), containers=showing("card"))
    assert gpu_files(card) == ["/dev/dri/card1", "/dev/dri/renderD128", "/dev/kfd"]
    partition = f"{ATTRIBUTES}.type == 'amdgpu-partition' && {ATTRIBUTES}.partitionProfile == 'cpx_nps4'"
    both = [request(DRIVER, name=name, selector=partition) for name in ("p0", "p1")]
    parts = dra.run("parts", *both, matching="resource.kubernetes.io/pciBusID", containers=showing("parts"))
    assert gpu_files(parts)[2:] == ["/dev/dri/renderD144", "/dev/dri/renderD145", "/dev/kfd"]
    assert dra.keeps_waiting(dra.submit("two", request(DRIVER, 2, selector=large)))
    dra.node.delete("card")
    assert len(dra.node.seen("two").env["HAMI_PLUGIN_DEVICES"].split(",")) == 2
