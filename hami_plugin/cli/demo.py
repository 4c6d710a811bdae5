"""`hami-plugin demo`: the real daemon, on simulated hardware and stand-ins for the cluster."""

import argparse
import contextlib
import json
from collections.abc import Iterator, Mapping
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
_GPU_REGISTER = "hami.io/node-nvidia-register"
_CHIP = "huawei.com/Ascend910B3"
_REGISTER = "hami.io/node-register-Ascend910B3"


def main(flags: Flags, given: argparse.Namespace) -> int:
    print("The real daemon on simulated hardware, with stand-ins for the cluster.")
    with _node("910b3", "ascend-node") as stage:
        _share_a_chip(stage)
        _heal(stage)
    _neuron_geometry()
    _share_a_gpu()
    print("\nNext: `hami-plugin discover` on a real node, or docs/install/install.md for a cluster.")
    return 0


@contextlib.contextmanager
def _node(profile: str, name: str) -> Iterator[Stage]:
    with contextlib.closing(Stage(profile, name)) as stage:
        stage.start(f"--limiter-source={stage.machine.folder}/limiters")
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
    _say(f"Eight 910B3 chips, as the scheduler reads them in {_REGISTER}")
    columns = ("index", "id", "count", "devmem", "devcore", "health")
    chips = _registered(stage, _REGISTER)
    shown = (chip | {"id": short_id(chip["id"])} for chip in chips[:3])
    print(table(columns, ([chip.get(column, 0) for column in columns] for chip in shown)))
    print(f"... and five more. The kubelet has {len(stage.kubelet.healthy(_CHIP))} of {_CHIP}.")
    _say("Four pods of 16384 MiB share chip 2")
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


def _wait_for_change(stage: Stage, allocatable: int) -> None:
    wait_for(lambda: len(stage.kubelet.healthy(_CHIP)) != allocatable, "the daemon to notice")


def _heal(stage: Stage) -> None:
    _say("Chip 5 raises an alarm and recovers; then the kubelet restarts")
    rows = []
    for step, fault in (("alarm", "Alarm"), ("recovered", None), ("kubelet restarted", None)):
        before = len(stage.kubelet.healthy(_CHIP))
        stage.machine.set_fault("ascend", 5, fault)
        if step == "kubelet restarted":
            stage.kubelet.stop()
            stage.kubelet.start()
            before = 0
        _wait_for_change(stage, before)
        rows.append((step, _registered(stage, _REGISTER)[5].get("health", False), len(stage.kubelet.healthy(_CHIP))))
    print(table(("after", "chip 5 healthy in the annotation", "allocatable"), rows))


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
            if profile.startswith("inf2"):
                print(table(("node", "devices", "cores", "device file", "NEURON_RT_VISIBLE_CORES"), rows))
                _show_use(stage, index, core)


def _show_use(stage: Stage, index: int, core: int) -> None:
    _say("The pod on Inferentia2 loads a model of 9 GiB")
    with stage.machine.edit() as state:
        state["neuron"]["devices"][index]["used"] = {str(core): 9 << 30}
    _run("top", "--namespace=default", unseen=f"--url={stage.daemons[-1].address}")


def _run(*words: str, unseen: str) -> None:
    """Runs a command as a user would type it. `unseen` points it at the stand-ins."""
    print(f"$ kubectl hami {' '.join(words)}", flush=True)
    if cli.main([*words, unseen]) > 1:
        raise PluginError(f"`{words[0]}` failed, which is a bug")


def _share_a_gpu() -> None:
    _say("Two pods share a Tesla T4")
    names = ("CUDA_DEVICE_MEMORY_LIMIT_0", "CUDA_DEVICE_SM_LIMIT")
    with _node("t4", "gpu-node") as stage:
        card = _registered(stage, _GPU_REGISTER)[0]["id"]
        rows = []
        for name, memory, cores in (("notebook", 3000, 30), ("batch", 9000, 60)):
            assignment = {"hami.io/vgpu-devices-allocated": f"{card},NVIDIA,{memory},{cores}:;"}
            env = stage.run(_pod(stage, name, "nvidia.com/gpu", assignment))[0].response.envs
            rows.append((name, *(env[variable] for variable in names)))
        print(table(("pod", *names), rows))
        _explain(stage)


def _explain(stage: Stage) -> None:
    cluster = f"--kubeconfig={stage.folder}/kubeconfig"

    def wait(name: str, memory: int) -> None:
        container = {"name": "main", "resources": {"limits": {"nvidia.com/gpumem": str(memory)}}}
        spec = {"schedulerName": "hami-scheduler", "containers": [container]}
        stage.api.put("pods", {"metadata": {"name": name}, "spec": spec})
        _run("why", name, unseen=cluster)

    _say("A third pod waits")
    wait("trainer", 8000)
    _say("The card is taken out for repair. Its pods run on, and a small new one waits too")
    _run("cordon", "gpu-node", "0", unseen=cluster)
    wait_for(lambda: not _registered(stage, _GPU_REGISTER)[0].get("count"), "the daemon to close the card")
    wait("small", 1000)
