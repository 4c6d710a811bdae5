"""Pods of three vendors come and go while the daemon, the kubelet, the API link and the devices fail.

The node also reboots with other device numbers and without a card, and changes its front end under running pods.
With `--repair reset`, the daemon is instead killed while it repairs a card.
"""

import collections
import os
import random
import shutil
import time
import uuid
from pathlib import Path

import pytest

from hami_plugin.model.claims import ResourceClaim
from hami_plugin.model.devices import MIB
from hami_plugin.simulation.stage import wait_for
from tests.cluster.node import CLAIMS, PODS, control, sh
from tests.support.claims import GPUS, NEURONS, NPUS, request
from tests.support.pods import GPU, chips, pod
from tests.support.renumbering import swap

TEMPLATES = {16384: "vir05_1c_16g", 32768: "vir10_3c_32g", 65536: None}
LIVING = 14
SPECS = Path("/var/run/cdi")
SMALL = request(GPUS, memory="1Gi")


class Chaos:
    def __init__(self, dra, seed, *arguments):
        self.dra, self.node, self.random = dra, dra.node, random.Random(seed)
        self.proxy = self.node.proxy()
        hidden = self.node.write("node.yaml", "nodes: [{name: node-1, filterDevices: {index: [3, 4, 5, 6, 7]}}]")
        self.arguments = self.proxy.argument, f"--node-config-file={hidden}", *arguments
        self.daemon = dra.start("a100+910b3+inf2.24xlarge", *self.arguments)
        self.running = {}  # what each pod's container really got, in the order of their arrival
        self.submitted = 0
        self.faults = collections.Counter()
        self.violations = []
        self.owners = {}  # the device that each name in the slices stood for when it was first seen
        self.rebooted = set()
        self.missing = None  # the card that did not return from the last reboot
        self.check_names()

    def check_names(self):
        for name, entry in self.dra.published().items():
            device = entry["attributes"]["uuid"]["string"]
            if self.owners.setdefault(name, device) != device:
                self.violations.append((name, "now stands for", device))

    def arrive(self, count=3):
        """Each fits beside the others, so it must run in the end."""
        names = []
        for _ in range(count):
            wish = self.random.choice(
                [
                    request(GPUS, memory=f"{self.random.randint(1, 6)}Gi", cores=self.random.choice([0, 10])),
                    request(NPUS, memory=self.random.choice(["10Gi", "20Gi"])),
                    request(NEURONS, cores=self.random.choice([1, 1, 2])),
                ]
            )
            self.submitted += 1
            names.append(self.dra.submit(f"p{self.submitted}", wish, spec={"restartPolicy": "Always"}))
        return names

    def leave(self, name):
        del self.running[name]
        force = "?gracePeriodSeconds=0" if self.random.random() < 0.4 else ""
        self.node.api.request("DELETE", f"{PODS}/{name}{force}")
        self.node.api.request("DELETE", f"{CLAIMS}/{name}")

    def settle(self, names):
        """Room is made for those that the scheduler cannot place."""
        for name in names:
            deadline = time.monotonic() + 120
            while not self.node.output(name):
                status = self.node.pod(name)["status"]
                assert status["phase"] != "Failed" and time.monotonic() < deadline, (name, status)
                unplaced = any(each.get("reason") == "Unschedulable" for each in status.get("conditions", ()))
                if unplaced and self.running and self.dra.published():
                    self.leave(next(iter(self.running)))
                time.sleep(0.3)
            self.check(name, self.node.output(name).env)

    def check(self, name, env):
        (result,) = ResourceClaim.parse(self.node.api.request("GET", f"{CLAIMS}/{name}")).results
        memory = result.consumed.get("memory", 0) // MIB
        device = env["HAMI_PLUGIN_DEVICES"]
        if result.driver == GPUS:
            got = env["CUDA_DEVICE_MEMORY_LIMIT_0"], env["CUDA_DEVICE_SM_LIMIT"], env["SIMULATED_CDI_DEVICE"]
            right = got == (f"{memory}m", str(result.consumed["cores"]), device)
            cores = set()
        elif result.driver == NPUS:
            chip = self.node.machine.read()["ascend"]["devices"][chips(self.node.machine).index(device)]
            got = env["ASCEND_VISIBLE_DEVICES"], env.get("ASCEND_VNPU_SPECS")
            right = got == (str(chip["physical"]), TEMPLATES[memory])
            cores = set()
        else:
            cores = set(env.get("NEURON_RT_VISIBLE_CORES", "01"))
            right = (f"neurondevice{device[-1]}", len(cores)) == (result.device, result.consumed["cores"])
        right &= self.owners[result.device] == device
        self.running[name] = device, memory, cores
        here = [each for each in self.running.values() if each[0] == device]
        taken = [core for _, _, held in here for core in held]
        if not right or sum(each[1] for each in here) > (40960 if result.driver == GPUS else 65536):
            self.violations.append((name, result, env, here))
        if len(set(taken)) < len(taken):
            self.violations.append((name, "a core is held twice", here))

    def daemon_down(self):
        self.daemon.stop(kill=self.random.random() < 0.7)
        names = self.arrive()
        time.sleep(2)
        self.daemon = self.dra.start(None, *self.arguments)
        return names

    def killed_while_preparing(self):
        names = self.arrive()
        time.sleep(self.random.uniform(0.05, 0.6))
        self.daemon.stop(kill=True)
        self.daemon = self.dra.start(None, *self.arguments)
        return names

    def upgrade(self):
        old, names = self.daemon, self.arrive()
        self.daemon = self.dra.start(None, *self.arguments)
        names += self.arrive()
        old.stop()
        return names

    def kubelet_restart(self):
        names = self.arrive()
        self.node.restart_kubelet()
        return names

    def api_trouble(self):
        self.random.choice([self.proxy.fail, lambda: self.proxy.throttle(lag=3)])()
        names = self.arrive()
        time.sleep(3)
        self.proxy.heal()
        return names

    def device_fault(self):
        vendor, fault = self.random.choice([("nvidia", "ecc"), ("ascend", "Alarm"), ("neuron", "ecc")])
        self.node.machine.set_fault(vendor, 0, fault)
        names = self.arrive()
        time.sleep(2)
        self.node.machine.set_fault(vendor, 0, None)
        return names

    def files_lost(self):
        if self.random.random() < 0.5:
            shutil.rmtree(next(self.node.folder.glob("state-*")) / "claims", ignore_errors=True)
        else:
            for spec in SPECS.glob("hami-plugin*"):
                spec.unlink(missing_ok=True)
        return self.arrive()

    def reboot(self):
        """The cards and the chips swap numbers. One card stays away, and the next one takes its number."""
        self.daemon.stop(kill=True)
        control("stop-kubelet")
        for name in sh("ctr", "-n", "k8s.io", "tasks", "ls", "-q").split():
            sh("ctr", "-n", "k8s.io", "tasks", "kill", "-s", "KILL", name, check=False)
        for each in (*SPECS.iterdir(), *Path("/var/log/pods").iterdir()):
            shutil.rmtree(each) if each.is_dir() else each.unlink()
        with self.node.machine.edit() as state:
            state["boot"] = str(uuid.uuid4())
            gpus = state["nvidia"]["devices"]
            if self.missing:
                gpus.insert(0, self.missing)
            self.missing = None if self.missing else gpus.pop(0)
            for minor, gpu in enumerate(gpus):
                gpu["minor"] = minor
        swap(self.node.machine, "nvidia", "minor")
        for field in ("logic", "physical"):
            swap(self.node.machine, "ascend", field)
        self.node.restart_kubelet(reboot=True)
        self.daemon = self.dra.start(None, *self.arguments)
        stranded = [name for name, got in self.running.items() if self.missing and got[0] == self.missing["uuid"]]
        survivors = {name: got[0] for name, got in self.running.items() if name not in stranded}
        for name in survivors:
            self.check(name, self.node.seen(name).env)
        self.violations += [(name, "moved") for name in survivors if self.running[name][0] != survivors[name]]
        for name in stranded:
            self.violations += [(name, "started without its card")] if self.node.output(name) else []
            self.leave(name)
        self.rebooted = set(survivors)
        return []

    def other_front_end(self):
        """The device plugin runs for a while. It must give out no card while claims hold any, and let claims end."""
        self.settle([self.dra.submit(keeper := f"keeper{self.submitted}", SMALL, spec={"restartPolicy": "Always"})])
        self.daemon.stop()
        plugin = self.node.start(None, "--scheduler=none", *self.arguments, ready=False)
        self.node.create(pod(plain := f"plain{self.submitted}", {GPU: 1}))
        leaving = next(name for name in self.running if name != keeper)
        self.leave(leaving)
        wait_for(lambda: not any(leaving == each["metadata"]["name"] for each in self.pods()), "the pod to end", 120)
        time.sleep(3)
        self.violations += [(plain, "ran beside claims")] if self.node.output(plain) else []
        self.node.force_delete(plain)
        plugin.stop()
        self.daemon = self.dra.start(None, *self.arguments)
        return []

    def pods(self):
        return self.node.api.request("GET", PODS)["items"]

    def killed_in_repair(self):
        """A card with pods fails, and a process outlives them. The daemon dies before and after that process ends."""
        self.daemon.stop()  # it resets a card three times a day at most, so it must forget the earlier repairs
        (next(self.node.folder.glob("state-*")) / "nvidia-repair.json").unlink(missing_ok=True)
        self.daemon = self.dra.start(None, *self.arguments)
        self.settle([self.dra.submit(first := f"victim{self.submitted}", SMALL)])
        card = self.running[first][0]
        victims = {name for name, got in self.running.items() if got[0] == card}

        def change(**fields):
            with self.node.machine.edit() as state:
                gpu = next(each for each in state["nvidia"]["devices"] if each["uuid"] == card)
                gpu |= fields
                return gpu

        def kill_soon():
            time.sleep(self.random.uniform(0.5, 4))
            self.daemon.stop(kill=True)
            self.daemon = self.dra.start(None, *self.arguments)

        def present():
            return {each["metadata"]["name"] for each in self.pods() if "deletionTimestamp" not in each["metadata"]}

        change(fault="ecc", processes=[{"pid": 1, "mib": 900, "busy": 5}])
        kill_soon()
        wait_for(lambda: victims.isdisjoint(each["metadata"]["name"] for each in self.pods()), "the evictions", 120)
        time.sleep(3)
        assert change()["fault"] == "ecc"
        change(processes=[])
        kill_soon()
        wait_for(lambda: not change()["fault"], "the reset", 120)
        wait_for(lambda: not any(each.get("taints") for each in self.dra.published().values()), "the card's return", 60)
        self.violations += [(card, "was reset in use")] if change().get("resets_while_in_use") else []
        self.violations += [(name, "was evicted") for name in self.running.keys() - victims - present()]
        self.running = {name: got for name, got in self.running.items() if name not in victims}
        return []

    def run(self, lifetimes, *more_faults):
        faults = [self.daemon_down, self.killed_while_preparing, self.upgrade, self.kubelet_restart]
        faults += [self.api_trouble, self.files_lost, *more_faults]
        while self.submitted < lifetimes:
            for fault in self.random.sample(faults, len(faults)):
                while len(self.running) > LIVING:
                    self.leave(self.random.choice(list(self.running)))
                self.faults[fault.__name__] += 1
                self.settle(fault() + self.arrive())
                self.check_names()


@pytest.mark.parametrize("repair", ["report", "reset"])
def test_chaos_fails_no_pod_and_overbooks_nothing(dra, monkeypatch, repair):
    node = dra.node
    monkeypatch.setenv("KUBELET_GATES", "ResourceHealthStatus=false")  # docs/schedulers/dra.md says why
    node.restart_kubelet()
    chaos = Chaos(dra, int(os.environ.get("CHAOS_SEED", 1)), f"--repair={repair}")
    faults = [chaos.device_fault, chaos.reboot, chaos.other_front_end]
    chaos.run(
        int(os.environ.get("CHAOS_LIFETIMES", 80)), *faults if repair == "report" else [chaos.killed_in_repair] * 2
    )
    print(f"\n{chaos.submitted} pods ran through {dict(chaos.faults)}")
    assert chaos.violations == []
    assert all(node.undisturbed(name) for name in chaos.running.keys() - chaos.rebooted)
    assert "Traceback" not in node.log
    node.api.request("DELETE", PODS)
    wait_for(lambda: not list(SPECS.glob("hami-plugin*")), "every claim to be given back", 90)
