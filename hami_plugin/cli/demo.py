"""`hami-plugin demo`: the real daemon, on simulated hardware and stand-ins for the cluster."""

import argparse
import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime

from hami_plugin import cli
from hami_plugin.cli.output import paragraph, short_id, table
from hami_plugin.config.flags import Flags
from hami_plugin.errors import PluginError
from hami_plugin.model.pods import Json
from hami_plugin.simulation.kubelet import Rejected
from hami_plugin.simulation.stage import Stage, wait_for

OPTIONS = ()
EXAMPLE = "demo"
_GPU = "nvidia.com/gpu"
_GPU_REGISTER = "hami.io/node-nvidia-register"
_CHIP = "huawei.com/Ascend910B3"
_REGISTER = "hami.io/node-register-Ascend910B3"


def main(flags: Flags, given: argparse.Namespace) -> int:
    print("This is the real daemon on simulated hardware, with stand-ins for the cluster.")
    with _node("pcie", "gpu-node", "--repair=reset") as stage:
        cards = [device["id"] for device in _registered(stage, _GPU_REGISTER)]
        _share_a_gpu(stage, cards)
        _exceed_a_share(stage)
        _repair_a_card(stage)
    with _node("910b3", "ascend-node") as stage:
        _share_a_chip(stage)
    _neuron_geometry()
    print("\nNext, run `hami-plugin discover` on a real node, or read docs/install/install.md.")
    return 0


@contextlib.contextmanager
def _node(profile: str, name: str, *arguments: str) -> Iterator[Stage]:
    with contextlib.closing(Stage(profile, name)) as stage:
        stage.start(f"--limiter-source={stage.machine.folder}/limiters", *arguments)
        yield stage


def _say(text: str) -> None:
    print(f"\n== {text}\n", flush=True)


def _registered(stage: Stage, key: str) -> list[Json]:
    devices: list[Json] = json.loads(stage.api.node["metadata"]["annotations"][key])
    return devices


def _pod(stage: Stage, name: str, resource: str, annotations: Mapping[str, str]) -> Json:
    """Plays the scheduler: locks the node, and returns a pod with its assignment."""
    if "neuron" not in resource:
        lock = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ},default,{name}"
        stage.api.patch("nodes", stage.api.node_name, {"metadata": {"annotations": {"hami.io/mutex.lock": lock}}})
    metadata = {"name": name, "annotations": {"hami.io/bind-phase": "allocating", **annotations}}
    return {"metadata": metadata, "spec": {"containers": [{"name": "main", "resources": {"limits": {resource: "1"}}}]}}


def _slice(stage: Stage, name: str, chip: str) -> Json:
    assignment = {
        "hami.io/Ascend910B3-devices-allocated": f"{chip},Ascend910B3,16384,0:;",
        "huawei.com/Ascend910B3": json.dumps([{"UUID": chip, "temp": "vir05_1c_16g"}]),
    }
    return _pod(stage, name, _CHIP, assignment)


def _share_a_chip(stage: Stage) -> None:
    _say("Four pods of 16384 MiB share chip 2 of an Ascend 910B3 node")
    chips = _registered(stage, _REGISTER)
    rows = []
    for name in ("train-a", "train-b", "serve-c", "serve-d"):
        env = stage.run(_slice(stage, name, chips[2]["id"]))[0].response.envs
        phase = stage.api.objects["pods"][name]["metadata"]["annotations"]["hami.io/bind-phase"]
        rows.append((name, env["ASCEND_VISIBLE_DEVICES"], env["ASCEND_VNPU_SPECS"], phase))
    print(table(("pod", "ASCEND_VISIBLE_DEVICES", "ASCEND_VNPU_SPECS", "bind-phase"), rows))
    _say("A fifth pod writes its own annotation for that chip")
    try:
        stage.run(_slice(stage, "intruder", chips[2]["id"]))
    except Rejected as refusal:
        print(paragraph(str(refusal)))
    else:
        raise PluginError("the fifth pod was served, which is a bug")


def _neuron_geometry() -> None:
    _say("An Inferentia1 node beside an Inferentia2 node: each pod is assigned host core 5")
    rows = []
    for profile in ("inf1.6xlarge", "inf2.24xlarge"):
        with _node(profile, profile.partition(".")[0]) as stage:
            devices = _registered(stage, "hami.io/node-register-AWSNeuron")
            index, core = divmod(5, devices[0]["count"])
            assignment = {"hami.io/aws-neuron-devices-allocated": f"{devices[index]['id']},AWSNeuron,0,{1 << core}:;"}
            response = stage.run(_pod(stage, "infer", "aws.amazon.com/neuroncore", assignment))[0].response
            counts = [len(stage.kubelet.healthy(f"aws.amazon.com/{name}")) for name in ("neuron", "neuroncore")]
            file = response.devices[0].container_path
            rows.append((profile, *counts, file, response.envs["NEURON_RT_VISIBLE_CORES"]))
    print(table(("node", "devices", "cores", "device file", "NEURON_RT_VISIBLE_CORES"), rows))


def _run(*words: str, unseen: str) -> None:
    """Runs a command as a user would type it. `unseen` points it at the stand-ins."""
    print(f"$ kubectl hami {' '.join(words)}", flush=True)
    if cli.main([*words, unseen]) > 1:
        raise PluginError(f"`{words[0]}` failed, which is a bug")


def _share_a_gpu(stage: Stage, cards: Sequence[str]) -> None:
    _say("Two pods share card 0 of an NVIDIA node, and a third has a share of card 1")
    names = ("CUDA_DEVICE_MEMORY_LIMIT_0", "CUDA_DEVICE_SM_LIMIT")
    rows = []
    for name, index, memory, cores in (("notebook", 0, 3000, 30), ("batch", 0, 9000, 60), ("serving", 1, 4000, 50)):
        assignment = {"hami.io/vgpu-devices-allocated": f"{cards[index]},NVIDIA,{memory},{cores}:;"}
        env = stage.run(_pod(stage, name, _GPU, assignment))[0].response.envs
        rows.append((name, short_id(env["NVIDIA_VISIBLE_DEVICES"]), *(env[variable] for variable in names)))
    print(table(("pod", "card", *names), rows))


def _events(stage: Stage, *reasons: str) -> list[Json]:
    return [event for event in stage.api.events if event["reason"] in reasons]


def _exceed_a_share(stage: Stage) -> None:
    _say("The pod `notebook` gets around its limiter, and the driver shows it")
    for pid, name, index, memory in ((101, "notebook", 0, 5200), (102, "batch", 0, 7000), (103, "serving", 1, 3500)):
        stage.add_process(pid, name)
        with stage.machine.edit() as state:
            state["nvidia"]["devices"][index]["processes"].append({"pid": pid, "mib": memory, "busy": 20})
    wait_for(lambda: _events(stage, "ShareExceeded"), "the daemon to notice")
    _run("top", "--namespace=default", unseen=f"--url={stage.daemons[-1].address}")


def _repair_a_card(stage: Stage) -> None:
    _say("Card 0 fails. With --repair=reset, the daemon empties it and resets it")
    stage.machine.set_fault("nvidia", 0, "ecc")
    for name in ("notebook", "batch"):
        _end_once_evicted(stage, name)
    with stage.machine.edit() as state:
        state["nvidia"]["devices"][0]["processes"] = []
    wait_for(lambda: _events(stage, "DeviceRepaired"), "the repair")
    steps = _events(stage, "DeviceUnhealthy", "PodEvicted", "ResetStarted", "ResetFinished", "DeviceRepaired")
    on_node = (event for event in steps if event["involvedObject"]["kind"] == "Node")
    print(table(("Event", "message"), ((event["reason"], event["message"].partition("): ")[2]) for event in on_node)))
    pods = stage.api.objects["pods"]
    untouched = [name for name, pod in pods.items() if "deletionTimestamp" not in pod["metadata"]]
    print(f"\nStill running, on the other card: {', '.join(untouched)}")


def _end_once_evicted(stage: Stage, name: str) -> None:
    """Plays the kubelet, which ends a pod that has been evicted."""
    wait_for(lambda: "deletionTimestamp" in stage.api.objects["pods"][name]["metadata"], f"the eviction of {name}")
    stage.delete(name)
