"""A prepare goes by the claim and the pods that the kubelet means, despite namesakes and a late watch."""

import pytest

from hami_plugin import clock
from hami_plugin.errors import Refusal
from tests.support.claims import GPUS, claiming_pod, user
from tests.support.clocked import clocked
from tests.support.in_process_dra import InProcessDra, share
from tests.support.pods import pod

POLICY = "GPU_CORE_UTILIZATION_POLICY"


def unlimited(name):
    """A pod whose own variable would switch its core limit off, so that its claim's spec must override it."""
    return claiming_pod(name, user(name, env={POLICY: "disable"}))


def overrides_the_policy(record):
    return any(line.startswith(f"{POLICY}=") for line in record.parts[0].edits["env"])


@clocked
async def test_a_claim_that_is_gone_or_has_a_namesake_in_its_place_is_refused(bench):
    node = await InProcessDra(bench("t4")).start()
    ref = node.book("p")
    node.delete("resourceclaims", "p")
    with pytest.raises(Refusal, match="it has been deleted"):
        await node.prepare(ref)
    node.book("p")
    with pytest.raises(Refusal, match="it has been deleted"):
        await node.prepare(ref)
    assert node.records.all() == []


@clocked
async def test_only_the_drivers_own_results_and_parameters_count(bench):
    node = await InProcessDra(bench("t4")).start()
    nic = {"driver": "nic.example.com", "request": "nic", "device": "eth0"}
    with pytest.raises(Refusal, match=f"it is not allocated from {GPUS}"):
        await node.prepare(node.book("p", nic))
    passthrough = {"opaque": {"driver": "nic.example.com", "parameters": {"kind": "VfioDeviceConfig"}}}
    record = await node.prepare(node.book("q", nic, share(), config=[passthrough]))
    assert [device.name for device in record.devices()] == ["hami-gpu-0"]


@clocked
async def test_an_api_server_that_fails_is_asked_again_until_the_deadline(bench):
    node = await InProcessDra(bench("t4")).start()
    node.cluster.status = lambda method, path: 500
    began = clock.now()
    with pytest.raises(Refusal, match="status 500"):
        await node.prepare(node.book("p"))
    assert 10 <= clock.now() - began < 12


@pytest.mark.parametrize("shown", ["nothing", "a namesake", "no name for its template's claim", "no claim"])
@clocked
async def test_a_pod_is_read_again_when_the_watch_is_behind(bench, shown):
    node = await InProcessDra(bench("t4")).start()
    made, status = unlimited("p"), {}
    made["metadata"]["uid"] = "the-pod"
    if shown == "a namesake":
        node.admit(claiming_pod("p"))
    elif shown == "no name for its template's claim":
        made["spec"]["resourceClaims"] = [{"name": "p", "resourceClaimTemplateName": "template"}]
        status = {"resourceClaimStatuses": [{"name": "p", "resourceClaimName": "p"}]}
        node.admit(made)
    elif shown == "no claim":
        made = pod("p", user(env={POLICY: "disable"})) | {"metadata": made["metadata"]}
        mapping = {"containerName": "main", "resourceName": "nvidia.com/gpu", "requestName": "it"}
        status = {"extendedResourceClaimStatus": {"resourceClaimName": "p", "requestMappings": [mapping]}}
        node.admit(made)
    node.cluster.deliver()
    assert overrides_the_policy(await node.prepare(node.book("p", pods=[node.admit(made, **status)])))


@clocked
async def test_a_namesake_of_the_pod_that_a_claim_is_reserved_for_is_not_its_user(bench):
    node = await InProcessDra(bench("t4")).start()
    ref = node.book("p")
    node.admit(unlimited("p"))
    node.cluster.deliver()
    assert not overrides_the_policy(await node.prepare(ref))


@clocked
async def test_a_pod_that_the_watch_shows_in_full_is_not_asked_for(bench):
    node = await InProcessDra(bench("t4")).start()
    ref = node.book("p", pods=[node.admit(unlimited("p"))])
    node.cluster.deliver()
    assert overrides_the_policy(await node.prepare(ref))
    assert node.requests("/pods/p") == []
