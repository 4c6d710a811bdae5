"""`why` on workloads whose pods the API server refuses to create."""

import pytest

from tests.diagnostics.test_placed import gpus
from tests.support.pods import GPU, pod

QUOTA = f'pods "web-x" is forbidden: exceeded quota: team, requested: requests.{GPU}=1, limited: requests.{GPU}=0'
HAMI = 'admission webhook "vgpu.hami.io" denied the request: exceeding resource quota'


def workload(kind, limits=None, spec=None, said="", owner="", **status):
    template = {"metadata": {"labels": {"app": "web"}}, "spec": pod("", limits or {GPU: 1})["spec"]}
    metadata = {"name": "web", "uid": kind, "ownerReferences": [{"uid": owner}] if owner else []}
    status |= {"conditions": [{"type": "ReplicaFailure", "status": "True", "message": said}]} if said else {}
    return {"kind": kind, "metadata": metadata, "spec": {"template": template, **(spec or {})}, "status": status}


def event(kind):
    return {"kind": "Event", "reason": "FailedCreate", "involvedObject": {"kind": kind, "uid": kind}, "message": QUOTA}


def listed(ask, items, *arguments):
    found = ask("why", [gpus(), *items], "-o", "json", *arguments).json["workloads"]
    return [(answer["kind"], answer["cause"]) for answer in found]


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        (QUOTA, "QuotaExceeded"),
        (HAMI, "QuotaExceeded"),
        ('pods "web-x" is forbidden: failed quota: team: must specify limits.cpu', "PodNotCreated"),
        ('pods "web-x" is forbidden: violates PodSecurity "restricted:latest"', "PodNotCreated"),
    ],
)
def test_a_deployment_stands_for_its_replica_set(ask, said, cause):
    replica_set = workload("ReplicaSet", said=said, owner="Deployment")
    assert listed(ask, [workload("Deployment", said=said), replica_set]) == [("Deployment", cause)]
    assert listed(ask, [replica_set]) == [("ReplicaSet", cause)]


@pytest.mark.parametrize(
    ("kind", "spec", "status", "lacks_pods"),
    [
        ("StatefulSet", {"replicas": 2}, {"replicas": 1}, True),
        ("StatefulSet", {"replicas": 2}, {"replicas": 2}, False),
        ("DaemonSet", {}, {"desiredNumberScheduled": 1}, True),
        ("DaemonSet", {}, {"desiredNumberScheduled": 1, "currentNumberScheduled": 1}, False),
        ("Job", {}, {}, True),
        ("Job", {}, {"active": 1}, False),
        ("Job", {"suspend": True}, {}, False),
        ("Job", {}, {"conditions": [{"type": "Failed", "status": "True"}]}, False),
        ("Job", {"parallelism": 3, "completions": 5}, {"active": 1, "succeeded": 3}, True),
        ("Job", {"parallelism": 3, "completions": 5}, {"active": 1, "succeeded": 4}, False),
    ],
)
def test_an_event_counts_only_while_the_workload_lacks_pods(ask, kind, spec, status, lacks_pods):
    made = workload(kind, spec=spec, **status)
    assert listed(ask, [made, event(kind)]) == ([(kind, "QuotaExceeded")] if lacks_pods else [])
    assert listed(ask, [made]) == []


def test_a_workload_without_devices_is_left_out(ask):
    for limits in ({"cpu": 1}, {"example.com/licence": 1}):
        assert listed(ask, [workload("Deployment", limits, said=QUOTA)]) == []


def test_workloads_are_chosen_as_kubectl_chooses_them(ask):
    items = [workload("Deployment", said=QUOTA), workload("Job"), event("Job")]
    for arguments, count in (("web", 2), ("deploy/web", 1), ("jobs.batch/web", 1), ("-lapp=db", 0), ("-nother", 0)):
        assert len(listed(ask, items, arguments)) == count, arguments
    assert ask("why", [gpus(), *items], "pod/web").status == 2
    result = ask("why", [gpus(), *items])
    assert (result.status, "Deployment default/web, Job default/web: QuotaExceeded" in result.out) == (1, True)
