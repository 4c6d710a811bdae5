"""Cards fail under pods while the daemon is killed at each step of their repair. $CHAOS_SEED changes the choices."""

import os
import random
import time

from hami_plugin.simulation.stage import wait_for
from tests.cluster.node import PODS
from tests.cluster.repairing import hardware, keep_cards, lease_holders
from tests.support.pods import GPU, cards, gpu_pod

CARDS = 3
CALL_SECONDS = 0.3  # each CLI call takes this long, so that a kill can fall between two of them


class RepairChaos:
    """Plays the scheduler, and the driver's list of processes. A process outlives its pod for a while."""

    def __init__(self, node):
        self.node = node
        self.machine = node.simulate("pcie")
        keep_cards(node, CARDS)
        with self.machine.edit() as state:
            state["delay"] = CALL_SECONDS
        self.placed = {}  # card index by pod name
        self.lingering = {}  # when its process ends, by pod name
        self.faulty = None
        self.made = 0
        self.start()

    def start(self):
        self.daemon = self.node.start(None, "--repair=reset", "--vendors=nvidia")

    def fill(self):
        self.node.wait_allocatable(GPU, 10 * CARDS, 60)
        for index in sorted(set(range(CARDS)) - set(self.placed.values())):
            self.made += 1
            self.node.run(gpu_pod(f"pod-{self.made}", (cards(self.machine)[index], 1000, 0)))
            self.placed[f"pod-{self.made}"] = index
            with self.machine.edit() as state:
                state["nvidia"]["devices"][index]["processes"] = [{"pid": 4_000_000 + self.made, "mib": 500}]

    def observe(self):
        """Checks the invariants, and ends the processes of pods that have gone. Returns the pods that are leaving."""
        pods = {pod["metadata"]["name"]: pod["metadata"] for pod in self.node.api.request("GET", PODS)["items"]}
        leaving = [name for name in self.placed if name not in pods or "deletionTimestamp" in pods[name]]
        assert all(self.placed[name] == self.faulty for name in leaving), "a pod on a sound card was evicted"
        assert not hardware(self.machine, "resets_while_in_use"), "a card in use was told to reset"
        for name in leaving:
            if name not in pods and time.monotonic() > self.lingering.setdefault(name, time.monotonic() + 1.5):
                with self.machine.edit() as state:
                    state["nvidia"]["devices"][self.placed.pop(name)]["processes"] = []
        return leaving

    def until(self, condition, what):
        wait_for(lambda: condition(self.observe()), what, 90, every=0.03)

    def fail_and_kill(self, index, fault, moment):
        self.fill()
        resets = hardware(self.machine, "resets").get(index, 0)
        repaired = self.node.log.count("DeviceRepaired")
        self.faulty = index
        if not self.machine.log_fault("nvidia", index, fault):
            self.machine.set_fault("nvidia", index, fault)
        moments = {
            "lease taken": lambda leaving: lease_holders(self.node),
            "pod evicted": lambda leaving: leaving,
            "process left": lambda leaving: leaving and leaving[0] in self.lingering,
            "persistence off": lambda leaving: hardware(self.machine, "persistence").get(index) == "Disabled",
            "card reset": lambda leaving: hardware(self.machine, "resets").get(index, 0) > resets,
        }
        self.until(moments[moment], moment)
        self.daemon.stop(kill=True)
        self.start()
        self.until(lambda leaving: self.node.log.count("DeviceRepaired") > repaired and not leaving, "the repair")
        self.until(lambda leaving: not lease_holders(self.node), "the Lease")
        self.until(lambda leaving: hardware(self.machine, "persistence")[index] == "Enabled", "persistence mode")
        self.faulty = None


def test_a_daemon_that_is_killed_in_mid_repair_harms_no_sound_pod_and_resets_nothing_in_use(node):
    chance = random.Random(int(os.environ.get("CHAOS_SEED", "1")))
    chaos = RepairChaos(node)
    # A kill in the middle of a reset costs an attempt, so those two moments get a card each.
    early, *late = chance.sample(range(CARDS), CARDS)
    rounds = [(early, "lease taken"), (early, "pod evicted"), (early, "process left")]
    rounds += zip(late, ("persistence off", "card reset"), strict=True)
    for index, moment in chance.sample(rounds, len(rounds)):
        chaos.fail_and_kill(index, chance.choice(("ecc", "xid48")), moment)
    chaos.fill()
    assert not chaos.observe() and all(map(node.undisturbed, chaos.placed))
