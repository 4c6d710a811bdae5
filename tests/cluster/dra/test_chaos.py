"""Pods of three vendors come and go while the daemon, the kubelet, the API link and the devices fail."""

import collections
import os
import random
import shutil
import time
from pathlib import Path

from hami_plugin.model.claims import ResourceClaim
from hami_plugin.model.devices import MIB
from hami_plugin.simulation.stage import wait_for
from tests.cluster.node import CLAIMS, PODS
from tests.support.claims import GPUS, NEURONS, NPUS, request

TEMPLATES = {16384: "vir05_1c_16g", 32768: "vir10_3c_32g", 65536: None}
LIVING = 14


class Chaos:
    def __init__(self, dra, seed):
        self.dra, self.node, self.random = dra, dra.node, random.Random(seed)
        self.proxy = self.node.proxy()
        hidden = self.node.write("node.yaml", "nodes: [{name: node-1, filterDevices: {index: [3, 4, 5, 6, 7]}}]")
        self.arguments = self.proxy.argument, f"--node-config-file={hidden}"
        self.daemon = dra.start("a100-single+910b3+inf2.24xlarge", *self.arguments)
        self.running = {}  # what each pod's container really got, in the order of their arrival
        self.submitted = 0
        self.faults = collections.Counter()
        self.violations = []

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
            names.append(self.dra.submit(f"p{self.submitted}", wish))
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
            right = (env["CUDA_DEVICE_MEMORY_LIMIT_0"], env["CUDA_DEVICE_SM_LIMIT"]) == (
                f"{memory}m",
                str(result.consumed["cores"]),
            )
            cores = set()
        elif result.driver == NPUS:
            right = (f"npu-{env['ASCEND_VISIBLE_DEVICES']}-0", env.get("ASCEND_VNPU_SPECS")) == (
                result.device,
                TEMPLATES[memory],
            )
            cores = set()
        else:
            cores = set(env.get("NEURON_RT_VISIBLE_CORES", "01"))
            right = (f"neurondevice{device[-1]}", len(cores)) == (result.device, result.consumed["cores"])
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
            for spec in Path("/var/run/cdi").glob("hami-plugin*"):
                spec.unlink(missing_ok=True)
        return self.arrive()

    def run(self, lifetimes):
        faults = [self.daemon_down, self.killed_while_preparing, self.upgrade, self.kubelet_restart]
        faults += [self.api_trouble, self.device_fault, self.files_lost]
        while self.submitted < lifetimes:
            for fault in self.random.sample(faults, len(faults)):
                while len(self.running) > LIVING:
                    self.leave(self.random.choice(list(self.running)))
                self.faults[fault.__name__] += 1
                self.settle(fault() + self.arrive())


def test_chaos_fails_no_pod_and_overbooks_nothing(dra, monkeypatch):
    node = dra.node
    monkeypatch.setenv("KUBELET_GATES", "ResourceHealthStatus=false")  # docs/dra.md says why
    node.restart_kubelet()
    chaos = Chaos(dra, int(os.environ.get("CHAOS_SEED", 1)))
    chaos.run(int(os.environ.get("CHAOS_LIFETIMES", 80)))
    print(f"\n{chaos.submitted} pods ran through {dict(chaos.faults)}")
    assert chaos.violations == []
    assert all(node.undisturbed(name) for name in chaos.running)
    assert "Traceback" not in node.log
    node.api.request("DELETE", PODS)
    wait_for(lambda: not list(Path("/var/run/cdi").glob("hami-plugin*")), "every claim to be given back", 90)
