"""The scheduler's node filters."""

import pytest

from hami_plugin.diagnostics.constraints import REQUIRED, Constraints, requests_of
from hami_plugin.diagnostics.filters import NodeFilters

ROOM = {"cpu": "4", "memory": "8Gi", "pods": "2", "example.com/nic": "1"}
TAINTED = {"taints": [{"key": "team", "value": "a", "effect": "NoSchedule"}]}


def asks(name="main", **requests):
    return {"name": name, "resources": {"requests": requests}}


def affinity(*terms):
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": list(terms)}}}}


def term(key, operator, *values, section="matchExpressions"):
    return {section: [{"key": key, "operator": operator, "values": list(values)}]}


def port(number, **more):
    return {"containers": [{"name": "main", "ports": [{"hostPort": number, **more}]}]}


def cluster(node_spec=None, running=(), allocatable=ROOM, phase="Running"):
    filters = NodeFilters()
    for i, spec in enumerate(running):
        filters.add(
            "Pod", {"metadata": {"name": f"r{i}"}, "spec": spec | {"nodeName": "n"}, "status": {"phase": phase}}
        )
    metadata = {"name": "n", "labels": {"pool": "a", "generation": "3"}}
    filters.add("Node", {"metadata": metadata, "spec": node_spec, "status": {"allocatable": allocatable}})
    return filters


CASES = [
    (None, {"nodeSelector": {"pool": "a"}}, {}),
    ("SelectorMismatch", {"nodeSelector": {"pool": "a", "zone": "x"}}, {}),
    (None, affinity(term("pool", "In", "b"), term("generation", "Gt", "2")), {}),
    (None, affinity(term("zone", "NotIn", "x")), {}),
    (None, affinity(term("zone", "DoesNotExist")), {}),
    (None, affinity(term("metadata.name", "In", "n", section="matchFields")), {}),
    ("SelectorMismatch", affinity(term("generation", "Lt", "3"), term("pool", "Gt", "1"), term("zone", "Exists")), {}),
    ("SelectorMismatch", affinity(term("pool", "NotIn", "a")), {}),
    ("SelectorMismatch", affinity({}), {}),
    ("NodeCordoned", {}, {"node_spec": {"unschedulable": True}}),
    (None, {"tolerations": [{"operator": "Exists"}]}, {"node_spec": {"unschedulable": True} | TAINTED}),
    ("NodeTainted", {}, {"node_spec": TAINTED}),
    ("NodeTainted", {"tolerations": [{"key": "team", "value": "b"}]}, {"node_spec": TAINTED}),
    ("NodeTainted", {"tolerations": [{"key": "other", "operator": "Exists"}]}, {"node_spec": TAINTED}),
    ("NodeTainted", {"tolerations": [{"operator": "Exists", "effect": "NoExecute"}]}, {"node_spec": TAINTED}),
    (None, {"tolerations": [{"key": "team", "value": "a"}]}, {"node_spec": TAINTED}),
    (None, {}, {"node_spec": {"taints": [{"key": "team", "effect": "PreferNoSchedule"}]}}),
    (None, {"containers": [asks(cpu="1500m")]}, {"running": [{"containers": [asks(cpu="2.5")]}]}),
    ("NodeFull", {"containers": [asks(cpu="1501m")]}, {"running": [{"containers": [asks(cpu="2.5")]}]}),
    ("NodeFull", {"containers": [asks(memory="9G")]}, {}),
    ("NodeFull", {"containers": [asks(**{"hugepages-2Mi": "2Mi"})]}, {}),
    ("NodeFull", {"containers": [{"name": "main", "resources": {"limits": {"example.com/nic": 2}}}]}, {}),
    ("NodeFull", {}, {"running": [{}, {}]}),
    (None, {}, {"running": [{}, {}], "phase": "Succeeded"}),
    (None, {"containers": [asks(cpu="0")]}, {"running": [{"containers": [asks(cpu="5")]}]}),
    (None, {"containers": [asks(cpu="1")]}, {"allocatable": {"example.com/nic": "1"}}),
    ("HostPortInUse", port(80, hostIP="10.0.0.1"), {"running": [port(80)]}),
    (None, port(80, hostIP="10.0.0.1"), {"running": [port(80, hostIP="10.0.0.2")]}),
    (None, port(80, protocol="UDP"), {"running": [port(80)]}),
]


@pytest.mark.parametrize(("cause", "spec", "state"), CASES)
def test_each_filter(cause, spec, state):
    filters, constraints = cluster(**state), Constraints.parse(spec)
    passed, rejected = filters.screen(constraints, ["n"])
    assert passed == ([] if cause else ["n"])
    assert (filters.explain(constraints, rejected, "x").cause if rejected else None) == cause


def test_an_init_container_runs_beside_earlier_sidecars_and_overhead_is_added():
    sidecar = asks("sidecar", cpu="1", memory="1") | {"restartPolicy": "Always"}
    spec = {
        "initContainers": [asks("early", cpu="3500m"), sidecar, asks("late", cpu="3", memory="1")],
        "containers": [asks(cpu="1", memory="2"), asks(cpu="1", memory="2")],
        "overhead": {"cpu": "100m"},
    }
    assert requests_of(spec) == {"cpu": 4100, "memory": 5000}
    assert requests_of(spec | {"resources": {"requests": {"cpu": "6"}}}) == {"cpu": 6100, "memory": 5000}


def test_rules_that_are_not_evaluated_are_listed():
    repels = {"affinity": {"podAntiAffinity": {REQUIRED: [{"labelSelector": {"matchLabels": {"app": "db"}}}]}}}
    filters = cluster(running=[repels])

    def not_checked(spec, **metadata):
        filters.add("Pod", {"metadata": {"name": "p", "namespace": "default"} | metadata, "spec": spec})
        return filters.constraints_of(f"{metadata.get('namespace', 'default')}/p").not_checked

    assert not_checked({}, labels={"app": "web"}) == not_checked({}, labels={"app": "db"}, namespace="other") == ()
    assert not_checked({}, labels={"app": "db"}) == ("the anti-affinity of running pods",)
    assert not_checked(repels) == ("its pod anti-affinity",)
    assert not_checked({"volumes": [{"persistentVolumeClaim": {}}]}) == ("its persistent volumes",)
    assert not_checked({"topologySpreadConstraints": [{"whenUnsatisfiable": "ScheduleAnyway"}]}) == ()
