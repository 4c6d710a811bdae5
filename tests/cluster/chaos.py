"""A seeded run of pod lifetimes over three vendors, while everything around the daemon is broken in turn."""

import collections
import contextlib
import json
import random
import re
import statistics
import threading
import time
from datetime import UTC, datetime
from pathlib import Path

import psutil

from hami_plugin.errors import ApiError
from hami_plugin.kube.api import node_path, pod_path
from hami_plugin.simulation.stage import wait_for
from tests.cluster.node import PODS, control, sh
from tests.support.pods import B3, CORE, GPU, LOCK, ascend_pod, cards, chips, gpu_pod, neuron_pod

POLL_SECONDS = 1.0
AT_ONCE = 12
VIEWS = {
    "ascend": (B3, "hami.io/node-register-Ascend910B3", 4, "Alarm"),
    "neuron": (CORE, "hami.io/node-register-AWSNeuron", 2, "ecc"),
    "nvidia": (GPU, "hami.io/node-nvidia-register", 10, "ecc"),
}
CAPACITY = {"ascend": 65536, "nvidia": 40960, "neuron": 1}
Booking = collections.namedtuple("Booking", "vendor place amount expected")


class Chaos:
    def __init__(self, node, seed):
        self.node, self.seed = node, seed
        self.machine = node.simulate("mixed")
        self.state = node.folder / "state-mixed"
        self.state.mkdir()
        sh("mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", self.state)
        node.cleanups.callback(sh, "umount", "--lazy", self.state)
        self.bookings, self.running, self.leaving = {}, {}, set()
        self.outcomes, self.faults = collections.Counter(), collections.Counter()
        self.violations, self.settling, self.locks, self.samples = [], [], [], []
        self.faulty = dict.fromkeys(VIEWS)
        self.all_up_since, self.done = None, threading.Event()
        self.crashes = 0
        self.link, self.to_replace, self.replaced = node.proxy(), [], 0
        self.start_daemon()

    def start_daemon(self):
        arguments = f"--poll-interval={POLL_SECONDS}", "--command-timeout=2", "--cleanup-grace=5", self.link.argument
        self.daemon = self.node.start(None, *arguments, ready=False)
        self.all_up_since = time.monotonic()

    def book(self, name, chance):
        """Plays a scheduler that is sometimes wrong: one choice in ten ignores what is taken."""
        vendor, careless = chance.choice(sorted(VIEWS)), chance.random() < 0.1
        for _ in range(20):
            index = chance.randrange(3)
            if vendor == "ascend":
                template, amount = chance.choice((("vir05_1c_16g", 16384), ("vir10_3c_32g", 32768)))
                made, place = ascend_pod(name, chips(self.machine)[index], template, amount), index
                expected = {"ASCEND_VISIBLE_DEVICES": str(index), "ASCEND_VNPU_SPECS": template}
            elif vendor == "nvidia":
                card, amount = cards(self.machine)[index], chance.randrange(8000, 22000)
                made, place = gpu_pod(name, (card, amount, 0)), index
                expected = {"NVIDIA_VISIBLE_DEVICES": card, "CUDA_DEVICE_MEMORY_LIMIT_0": f"{amount}m"}
            else:
                index, core, amount = chance.randrange(4), chance.randrange(2), 1
                made, place = neuron_pod(name, CORE, 1, {index: 1 << core}), (index, core)
                expected = {"NEURON_RT_VISIBLE_CORES": str(core), "files": f"/dev/neuron{index}"}
            booking = Booking(vendor, place, amount, expected)
            if careless or self.load(self.bookings.values(), booking) + amount <= CAPACITY[vendor]:
                return made, booking
        return None

    @staticmethod
    def load(bookings, like):
        return sum(each.amount for each in bookings if each[:2] == like[:2])

    def submit(self, name, chance):
        found = self.node.get()
        # A scheduler sends no pods to a node that shows no devices.
        if not all(int(found["status"]["allocatable"].get(resource, 0)) for resource, *_ in VIEWS.values()):
            return False
        if not (booked := self.book(name, chance)):
            return False
        if chance.random() < 0.6 and booked[1].vendor != "neuron" and LOCK not in found["metadata"]["annotations"]:
            lock = {LOCK: f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ},default,{name}"}
            metadata = {"resourceVersion": found["metadata"]["resourceVersion"], "annotations": lock}
            self.node.api.request("PATCH", node_path(self.node.name), {"metadata": metadata})
        self.bookings[name] = booked[1]
        self.node.bind(booked[0])
        return True

    def follow(self, chance):
        pods = {pod["metadata"]["name"]: pod for pod in self.node.api.request("GET", PODS)["items"]}
        for name, booking in list(self.bookings.items()):
            status = pods.get(name, {}).get("status", {})
            if name not in pods:
                del self.bookings[name]
                self.leaving.discard(name)
                if chance.random() < 0.3:
                    self.to_replace.append(name)
            elif name in self.leaving:
                continue
            elif name in self.running:
                if status["phase"] == "Failed":
                    self.violations.append(f"{name} ran and was then failed: {status.get('message')}")
                if time.monotonic() > self.running[name][1] and chance.random() < 0.2 and not self.done.is_set():
                    self.replace_at_once(name, chance)
                elif time.monotonic() > self.running[name][1] or status["phase"] == "Failed":
                    self.end(name)
            elif status["phase"] == "Failed":
                self.outcomes[classify(status)] += 1
                self.end(name)
            elif seen := self.node.output(name, uid=pods[name]["metadata"]["uid"]):
                got = seen.env | {"files": " ".join(seen.neuron_files)}
                if not booking.expected.items() <= got.items():
                    self.violations.append(f"{name} expected {booking.expected} and got {got}")
                self.running[name] = booking, time.monotonic() + chance.uniform(0, 3)
                if self.load((each for each, _ in self.running.values()), booking) > CAPACITY[booking.vendor]:
                    self.violations.append(f"{name} overbooks {booking}")
                self.outcomes["served"] += 1

    def end(self, name):
        self.running.pop(name, None)
        self.node.api.request("DELETE", pod_path(f"default/{name}"))
        self.leaving.add(name)

    def replace_at_once(self, name, chance):
        """The kubelet has two pods of one name for a moment."""
        del self.running[name]
        self.leaving.add(name)
        self.node.force_delete(name)
        del self.bookings[name]
        self.leaving.discard(name)
        self.replaced += self.submit(name, chance)

    def revive_the_kubelet(self):
        """As its service manager would. It panics when a force-deleted pod's start overlaps an admission."""
        crashes = (self.node.cluster_dir / "log/kubelet").read_bytes().count(b"\npanic: ")
        if crashes > self.crashes:
            self.crashes = crashes
            self.restart_kubelet(None)

    def views_are_right(self):
        if not self.node.kubelet_allocatable():
            self.revive_the_kubelet()
        with contextlib.suppress(ApiError, KeyError, OSError, ValueError):
            annotations, healthy = self.node.annotations(), self.node.kubelet_allocatable()
            for vendor, (resource, key, shares, _) in VIEWS.items():
                wanted = [index != self.faulty[vendor] for index in range(6 if vendor == "neuron" else 8)]
                if [each.get("health", False) for each in json.loads(annotations[key])] != wanted:
                    return False
                if healthy.get(resource) != shares * sum(wanted):
                    return False
            return True
        return False

    def kill_daemon(self, chance):
        self.all_up_since = None
        self.daemon.stop(kill=True)
        time.sleep(chance.uniform(0, 1))
        self.start_daemon()

    def restart_kubelet(self, chance):
        self.all_up_since = None
        self.node.restart_kubelet()
        self.all_up_since = time.monotonic()

    def restart_api_server(self, chance):
        self.all_up_since = None
        control("stop-apiserver")
        time.sleep(chance.uniform(0, 3))
        control("start-apiserver")
        self.node.wait_for_api()
        self.all_up_since = time.monotonic()

    def spoil_the_link(self, chance, spoil):
        self.all_up_since = None
        spoil()
        time.sleep(chance.uniform(6, 16))
        self.link.heal()
        self.all_up_since = time.monotonic()

    def throttle_the_api(self, chance):
        self.spoil_the_link(chance, lambda: self.link.throttle(lag=chance.uniform(0, 5)))

    def delay_the_api(self, chance):
        self.spoil_the_link(chance, lambda: self.link.slow_down(chance.uniform(1, 5), lag=chance.uniform(0, 5)))

    def lag_the_watch(self, chance):
        self.spoil_the_link(chance, lambda: self.link.slow_down(0, lag=chance.uniform(2, 8)))

    def cut_the_link(self, chance):
        self.spoil_the_link(chance, self.link.fail)

    def delete_annotations(self, chance):
        self.node.annotate({key: None for key in self.node.annotations() if "node-" in key and "hami" in key})

    def break_a_cli(self, chance):
        tool = chance.choice(("npu-smi", "neuron-ls", "nvidia-smi"))
        self.machine.set_mood(tool, chance.choice(("hang", "garbage")))
        time.sleep(chance.uniform(1, 9))
        self.machine.set_mood(tool, "ok")

    def fill_the_state_directory(self, chance):
        with contextlib.suppress(OSError):
            (self.state / "filler").write_bytes(bytes(2 << 20))
        self.change_a_device(chance)
        time.sleep(2)
        if chance.random() < 0.5:
            self.kill_daemon(chance)
            time.sleep(2)
        (self.state / "filler").unlink()

    def corrupt_the_state_directory(self, chance):
        for file in Path(self.state).glob("*.json"):
            file.write_bytes(chance.randbytes(chance.randrange(200)))
        if chance.random() < 0.5:
            self.kill_daemon(chance)

    def change_a_device(self, chance):
        vendor = chance.choice(sorted(VIEWS))
        index, self.faulty[vendor] = self.faulty[vendor], None
        if index is None:
            index = self.faulty[vendor] = chance.randrange(6)
        self.machine.set_fault(vendor, index, None if self.faulty[vendor] is None else VIEWS[vendor][3])

    def break_things(self, lifetimes):
        """The last 60% spares the daemon's process, so that a leak in it would show."""
        chance = random.Random(self.seed + 1)
        gentle = [
            self.restart_kubelet,
            self.restart_api_server,
            self.delete_annotations,
            self.break_a_cli,
            self.change_a_device,
            self.throttle_the_api,
            self.delay_the_api,
            self.lag_the_watch,
            self.cut_the_link,
        ]
        fatal = [self.kill_daemon, self.fill_the_state_directory, self.corrupt_the_state_directory]
        while not self.done.is_set() or not self.faults:
            kinds = gentle if self.outcomes.total() > lifetimes * 0.4 and self.faults else gentle + fatal
            for fault in chance.sample(kinds, len(kinds)):
                self.faults[fault.__name__] += 1
                fault(chance)
                ended = time.monotonic()
                wait_for(self.views_are_right, f"both views after {fault.__name__}", 90)
                self.settling.append((time.monotonic() - ended, fault.__name__))
                self.done.wait(chance.uniform(1, 6))

    def watch_lock(self, held):
        value, now, since = self.node.annotations().get(LOCK), time.monotonic(), self.all_up_since
        held = held if held[0] == value else (value, now)
        if value and since:
            self.locks.append(now - max(held[1], since))
        return held

    def sample(self):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.daemon.process.pid)
            self.samples.append(
                (process.pid, process.memory_info().rss / 2**20, process.num_threads(), process.num_fds())
            )

    def run(self, lifetimes):
        self.daemon.wait_until_ready()
        chance, errors, number, held = random.Random(self.seed), [], 0, (None, 0)

        def guarded():
            try:
                self.break_things(lifetimes)
            except BaseException as error:
                errors.append(error)

        breaker = threading.Thread(target=guarded)
        breaker.start()
        progress = (0, time.monotonic())
        try:
            while not errors and (breaker.is_alive() or self.bookings or held[0]):
                if self.outcomes.total() != progress[0]:
                    progress = self.outcomes.total(), time.monotonic()
                assert time.monotonic() - progress[1] < 240, f"no progress, with {self.bookings}"
                if self.outcomes.total() >= lifetimes:
                    self.done.set()
                with contextlib.suppress(ApiError):
                    held = self.watch_lock(held)
                    self.follow(chance)
                    for _ in range(AT_ONCE - len(self.bookings) if breaker.is_alive() else 0):
                        number += 1
                        if self.to_replace:
                            self.replaced += self.submit(self.to_replace.pop(), chance)
                        else:
                            self.submit(f"p{number}", chance)
                self.sample()
                time.sleep(0.2)
        finally:
            self.done.set()
            breaker.join()
        if errors:
            raise errors[0]

    def growth(self):
        """Medians of memory, threads and descriptors in each quarter of the last daemon's life."""
        last = [sample[1:] for sample in self.samples if sample[0] == self.samples[-1][0]]
        quarters = (last[len(last) * i // 4 : len(last) * (i + 1) // 4] or last for i in range(4))
        return [[round(statistics.median(column), 1) for column in zip(*part, strict=True)] for part in quarters]


def classify(status):
    ended = [each["state"].get("terminated", {}) for each in status.get("containerStatuses", ())]
    message = status.get("message") or " ".join(f"{each.get('reason')} {each.get('message')}" for each in ended)
    for words, kind in (
        ("is held by", "refused: overbooked"),
        ("would hold", "refused: overbooked"),
        ("is unhealthy", "refused: faulty device"),
        ("the API server did not", "refused: API server out of reach"),
        ("hami-plugin refuses", f"refused: {message.rpartition(': ')[2][:90]}"),
    ):
        if words in message:
            return kind
    return "failed by the kubelet: " + re.sub(r"\S*[/\d]\S*", "_", message.removeprefix("Pod was rejected: "))[:200]
