"""One scene for every vendor and front end: real containers whose PIDs stand in the simulated driver's listing."""

import json
import os

from hami_plugin.simulation.stage import wait_for
from tests.cluster.node import sh
from tests.support.pods import pod

MIB = 1 << 20
SECRET = "--token=hunter2"


def container_pids():
    """Returns each container's first process, by the container's id."""
    tasks = map(str.split, sh("ctr", "-n", "k8s.io", "tasks", "ls").splitlines()[1:])
    return {task[0]: int(task[1]) for task in tasks}


def host_pid(node, name):
    status = wait_for(lambda: (found := node.pod(name)["status"])["phase"] == "Running" and found)
    return container_pids()[status["containerStatuses"][0]["containerID"].rpartition("/")[2]]


def check(node, daemon, vendor):
    """Makes the pods `whole`, `greedy` and `honest` use their devices, beside a pod and a host with no share."""
    node.run(pod("stray", {}))
    usage = json.loads(daemon.get("/usage")[1])
    index = {device["id"]: device["index"] for device in usage["devices"]}
    shares = {entry["pod"]: entry for entry in usage["containers"]}
    mib = {name: entry["memory_bytes"] // MIB for name, entry in shares.items()}
    places = {name: index[entry["device"]] for name, entry in shares.items()}
    spare = max(set(index.values()) - set(places.values()))
    uses = [("whole", 5000), ("greedy", mib["greedy"] + 2000), ("honest", mib["honest"] + 300), ("stray", 900)]
    listed = [(places.get(name, spare), host_pid(node, name), amount) for name, amount in uses]
    with node.machine.edit() as state:
        devices = state[vendor]["devices"]
        for place, pid, amount in [*listed, (spare, os.getpid(), 3000)]:
            devices[place].setdefault("processes", []).append({"pid": pid, "mib": amount, "busy": 40, "name": SECRET})
        if vendor == "neuron":  # its driver counts memory by core
            devices[places["whole"]]["used"] = {"0": 5000 * MIB}
            devices[places["greedy"]]["used"] = {"0": 1000 * MIB, "1": 1000 * MIB}

    def events():
        items = node.api.request("GET", "/api/v1/events")["items"]
        kinds = ("ShareExceeded", "UnallocatedUse", "HostProcess")
        return sorted((event["reason"], event["involvedObject"]["name"]) for event in items if event["reason"] in kinds)

    expected = [("HostProcess", node.name), ("ShareExceeded", "greedy"), ("UnallocatedUse", "stray")]
    wait_for(lambda: len(events()) >= 3, "three Events")
    usage = json.loads(daemon.get("/usage")[1])
    (whole,) = [entry for entry in usage["containers"] if entry["pod"] == "whole"]
    assert (whole["memory_used_bytes"], whole["device_fraction"]) == (5000 * MIB, 1)
    assert whole["busy_percent"] == (40 if vendor == "nvidia" else None)
    assert {(use["pod"], use["container"]) for use in usage["outside_use"]} == {
        ("", ""),
        ("greedy", "main"),
        ("stray", "main"),
    }

    wait_for(lambda: "hami-plugin.io/outside-use" in node.annotations(), "the Node's annotation")
    (inspected,) = json.loads(sh("kubectl", "hami", "inspect", "-o", "json", check=False))["nodes"]
    assert {kind for kind, _ in expected} <= {finding["code"] for finding in inspected["findings"]}
    shown = [daemon.get("/usage")[1], daemon.get("/metrics")[1], node.api.request("GET", "/api/v1/events"), node.get()]
    assert "hunter" not in f"{shown}{node.log}"
    assert events() == expected
    assert all(node.undisturbed(name) for name, _ in uses)


def list_process(node, vendor, pod_name, mib):
    """Has the driver list a pod's process on the vendor's first device."""
    process = {"pid": host_pid(node, pod_name), "mib": mib}
    with node.machine.edit() as state:
        state[vendor]["devices"][0].setdefault("processes", []).append(process)
