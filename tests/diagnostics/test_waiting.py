"""`why` for pods that wait under HAMi, Volcano or no scheduler: node filters, mistakes and what was not checked."""

import json

import pytest

from hami_plugin.diagnostics import fitting
from hami_plugin.diagnostics.constraints import REQUIRED
from tests.diagnostics.test_filters import affinity, term
from tests.diagnostics.test_inspect import chip_register, node, running
from tests.diagnostics.test_why import CORES, MEMORY, QUOTA, SMALL, gpus, held, waiting
from tests.support.pods import (
    B3,
    CORE,
    GPU,
    NEURON,
    VGPU,
    VGPU_CORES,
    VGPU_MEMORY,
    container,
    gpu_assignment,
    pod,
    privileged,
    segment,
    volcano_pod,
)

STOCK = "default-scheduler"
MUTEX = {"hami.io/gpu-scheduler-policy": "binpack, mutex"}
TAINT = {"key": "team", "value": "a", "effect": "NoSchedule"}
FULL = [held("a", "g0", 24576), held("b", "g1", 24576)]
QUARTER = {"memoryMB": 6000, "core": 25, "placements": [{"start": start, "size": 1} for start in range(4)]}
ONLY_MIG = {"nvidia.com/vgpu-mode": "mig"}
PROFILES = {"mode": "mig", "migProfiles": [QUARTER]}


def with_spec(made, **spec):
    return made | {"spec": made.get("spec", {}) | spec}


def offering(made, **amounts):
    status = made["status"]
    return made | {"status": {"capacity": status["capacity"], "allocatable": status["allocatable"] | amounts}}


def unscheduled(resource=GPU, count=2, **second):
    cards = [{"id": f"g{i}", "vendor": "nvidia", "index": i, "count": count, "resource": resource} for i in (0, 1)]
    made = node({"hami-plugin.io/devices": json.dumps([cards[0], cards[1] | second])}, {resource: 2 * count})
    return offering(made, **{resource: str(count)}) if second else made


def described(**fields):
    return {"hami-plugin.io/devices": json.dumps([{"id": "g1", "vendor": "nvidia", "index": 1, "count": 1} | fields])}


def vgpus():
    register = "".join(f"g{i},4,24576,NVIDIA-A10,true,hami-core:" for i in (0, 1))
    return node({"volcano.sh/node-vgpu-register": register}, {VGPU: 8, VGPU_MEMORY: 49152, VGPU_CORES: 200})


def after_init(exit_codes):
    """A pod whose init container had both cards whole, and whose container has 1000 MiB of one."""
    text = segment("NVIDIA", ("g0", 24576, 0), ("g1", 24576, 0)) + ";" + segment("NVIDIA", ("g0", 1000, 0)) + ";"
    made = running(pod("i", {GPU: 1}, init=[container({GPU: 2}, "first")], annotations=gpu_assignment(text)))
    states = [{"running": {}} if code is None else {"terminated": {"exitCode": code}} for code in exit_codes]
    statuses = [{"name": name, "state": state} for name, state in zip(("first", "other"), states, strict=False)]
    return made | {"status": made["status"] | {"initContainerStatuses": statuses}}


def several(*sizes, **more):
    return waiting(*(container({GPU: 1, MEMORY: size}, f"c{i}") for i, size in enumerate(sizes)), **more)


CASES = {
    "MemoryFull in its own pool": (
        [gpus(), gpus(name="node-2"), *FULL, waiting(SMALL, **affinity(term("pool", "In", "node-1")))],
        "other nodes are ruled out: node-2 (not matched by its node affinity)",
    ),
    "NodeCordoned": ([with_spec(gpus(), unschedulable=True), waiting(SMALL)], "kubectl uncordon node-1"),
    "NodeTainted": ([with_spec(gpus(), taints=[TAINT]), waiting(SMALL)], "the untolerated taint team=a:NoSchedule"),
    "NodeFull": ([gpus(), running(pod("c", {"cpu": 7})), waiting(SMALL | {"cpu": 2})], "2 of cpu, and at most 1 is"),
    "SchedulingGated": ([gpus(), waiting(SMALL, schedulingGates=[{"name": "kueue/admission"}])], "kueue/admission"),
    "MemoryInBytes": ([gpus(), waiting({GPU: 1, MEMORY: "8Gi"})], f"write `{MEMORY}: 8192`"),
    "MemoryInBytes under Volcano": ([vgpus(), waiting({VGPU: 1, VGPU_MEMORY: "512Mi"}, scheduler="volcano")], ": 512`"),
    "NoSuchResource beside one that exists": (
        [gpus(), waiting({GPU: 1, "nvidia.com/gpu.memory": 8000})],
        f"no node offers nvidia.com/gpu.memory correct the name, perhaps to {MEMORY}",
    ),
    "NoSuchResource without a plugin": (
        [node({}, {}), waiting({NEURON: 1}, scheduler=STOCK)],
        f"offers {NEURON} check",
    ),
    "NoSuchResource as 0": ([node({}, {GPU: 0}), waiting({GPU: 1}, scheduler=STOCK)], "offers 0 of it: node-1"),
    "NoSuchResource as 0 but listed": ([offering(gpus(), **{GPU: "0"}), waiting(SMALL)], f"allocatable {GPU} is 0"),
    "NoSuchResource that only HAMi reads": ([unscheduled(), waiting(SMALL, scheduler=STOCK)], "only a scheduler that"),
    "WouldFit with HAMi's priority": ([gpus(), waiting(SMALL | {"nvidia.com/priority": 1})], "node-1"),
    "MutexPolicy": ([gpus(), held("a", "g0", 1), held("b", "g1", 1), waiting(SMALL, annotations=MUTEX)], "to itself"),
    "WouldFit with mutex": ([gpus(), held("a", "g0", 1), waiting(SMALL, annotations=MUTEX)], "node-1"),
    "PrivilegedContainer": ([gpus(), privileged(waiting(SMALL, scheduler=STOCK))], "the webhook skips a privileged"),
    "WebhookMissed for Volcano's devices": ([vgpus(), waiting({VGPU: 1})], "waits for hami-scheduler"),
    "WebhookMissed for HAMi's devices": ([gpus(), waiting(SMALL, scheduler="volcano")], "waits for volcano"),
    "NodeUnregistered": ([node({}, {GPU: 2}), waiting(SMALL)], "not registered with hami-scheduler"),
    "QuotaExceeded by the sum": ([gpus(), QUOTA, several(3000, 3000)], "needs 6000"),
    "QuotaExceeded by a whole card": ([gpus(devmem=8000), QUOTA, waiting({GPU: 1})], "needs 8000"),
    "WouldFit on the card that the quota allows": ([gpus(devmem=5000), QUOTA, waiting({GPU: 1})], "node-1"),
    "QuotaExceeded in cores": (
        [
            gpus(),
            QUOTA | {"spec": {"hard": {f"limits.{CORES}": 50}}},
            held("a", "g0", 1, 40),
            waiting(SMALL | {CORES: 20}),
        ],
        "holds 40 of 50",
    ),
    "WouldFit once init containers have ended": ([gpus(), after_init([0]), waiting({GPU: 1})], "node-1"),
    "MemoryFull while one runs": ([gpus(), after_init([0, None]), waiting(SMALL)], "default/i"),
    "WouldFit as several partitions of a card": (
        [gpus(**PROFILES), held("a", "g0", 24576), waiting({GPU: 4, MEMORY: 5000})],
        "node-1",
    ),
    "TooManyDevices as partitions": ([gpus(**PROFILES), waiting({GPU: 6, MEMORY: 5000})], "that many partitions"),
    "LargerThanAnyDevice as a partition": (
        [gpus(**PROFILES), waiting({GPU: 1, MEMORY: 7000}, annotations=ONLY_MIG | {"nvidia.com/use-gpuuuid": "g1"})],
        "the largest partition has 6000 MiB",
    ),
    "DeviceDraining": (
        [gpus(extra=described(cordoned=True, becomes="whole", waits_for=["team/old"])), waiting({GPU: 2})],
        "has become whole wait for team/old to end",
    ),
    "SharesFull on a whole card": (
        [gpus(1, described(mode="whole")), held("a", "g0", 24576), held("b", "g1", 1), waiting(SMALL)],
        "device 1 of node-1 takes one pod at a time",
    ),
    "SelectorMismatch for a reserved card": (
        [
            gpus(extra=described(id="g2", resource="example.com/v100", reserved_as="example.com/v100")),
            waiting(SMALL, annotations={"nvidia.com/use-gputype": "V100"}),
        ],
        "offered only as example.com/v100",
    ),
    "WouldFit as two shares of a card": ([unscheduled(), waiting({GPU: 3}, scheduler=STOCK)], "node-1"),
    "TooManyDevices by count": ([unscheduled(), waiting({GPU: 5}, scheduler=STOCK)], "node-1, has 4"),
    "SharesFull by count": (
        [unscheduled(), running(pod("a", {GPU: 3})), waiting({GPU: 2}, scheduler=STOCK)],
        "the most that is free is 1",
    ),
    "DeviceFaulty by count": ([unscheduled(fault="XID 79"), waiting({GPU: 3}, scheduler=STOCK)], "XID 79"),
    "DeviceCordoned by count": ([unscheduled(cordoned=True), waiting({GPU: 3}, scheduler=STOCK)], "uncordon node-1 g1"),
    "WouldFit under a name of its own": ([unscheduled("example.com/v100"), waiting({"example.com/v100": 1})], "node-1"),
    "WouldFit under another plugin": ([node({}, {GPU: 2}), waiting({GPU: 2}, scheduler=STOCK)], "node-1"),
    "WouldFit under AWS's plugin": ([node({}, {NEURON: 2, CORE: 4}), waiting({NEURON: 2}, scheduler=STOCK)], "node-1"),
    "DeviceFaulty under another plugin": (
        [offering(node({}, {GPU: 2}), **{GPU: "1"}), waiting({GPU: 2}, scheduler=STOCK)],
        "reports 1 as unhealthy",
    ),
    "NodeFull by Volcano's count of an init container": (
        [vgpus(), waiting({VGPU: 1}, init=[container({VGPU: 9}, "i")], scheduler="volcano")],
        f"requests 9 of {VGPU}",
    ),
    "CoresFull past 100 under Volcano": (
        [vgpus(), waiting({VGPU: 1, VGPU_CORES: 150}, scheduler="volcano")],
        "has 100",
    ),
    "InvalidRequest": (
        [node(chip_register(4), {B3: 8}), waiting({B3: 2, f"{B3}-memory": 16384}, scheduler="volcano")],
        "must be whole",
    ),
    "SharesFull as Volcano keeps a pod's containers apart": (
        [
            node(chip_register(4), {B3: 8}),
            waiting(*(container({B3: 1, f"{B3}-memory": 1}, name) for name in "abc"), scheduler="volcano"),
        ],
        "its own containers",
    ),
    "NotChecked": (
        [gpus(), waiting(SMALL, said="1 volume node affinity conflict", volumes=[{"persistentVolumeClaim": {}}])],
        'the scheduler says: "1 volume node affinity conflict"',
    ),
    "NotChecked for a gang": (
        [vgpus(), waiting({VGPU: 1}, scheduler="volcano", said="assigned to node-1, once minAvailable is satisfied")],
        "the rest of its gang does not fit",
    ),
}


@pytest.fixture
def why(ask):
    return lambda *items: ask("why", items, "p", "-o", "json").json["pods"][0]


@pytest.mark.parametrize("case", CASES)
def test_each_cause(why, case):
    items, words = CASES[case]
    answer = why(*items)
    assert answer["cause"] == case.split()[0], answer
    assert words in f"{answer['message']} {answer['remedy']}"


REPELS = {"affinity": {"podAntiAffinity": {REQUIRED: [{"labelSelector": {}}]}}}
SPREAD = {"volcano.sh/vgpu-podgroup-policy": "spread"}
NOT_CHECKED = {
    "nothing for a fit": ([gpus(), waiting(SMALL)], None),
    "nothing for a miss, which no further rule can reverse": ([gpus(), *FULL, waiting(SMALL, **REPELS)], None),
    "nothing where every order fits": ([gpus(), several(8000, 8000, 8000)], None),
    "nothing where no order fits": ([gpus(), several(13000, 13000, 13000)], None),
    "an order": ([gpus(), several(10000, 10000, 20000)], "the order in which"),
    "a quota's charge": ([gpus(), QUOTA, waiting(SMALL, init=[container({GPU: 1, MEMORY: 4500}, "i")])], "is charged"),
    "pod rules": ([gpus(), waiting(SMALL, **REPELS)], "its pod anti-affinity"),
    "preemption": ([gpus(), *FULL, waiting(SMALL, priority=10)], "preempt"),
    "an unknown scheduler": ([gpus(), waiting(SMALL, scheduler="kai")], "rules of its scheduler, kai"),
    "a refusal for no known reason": ([gpus(), waiting(SMALL, said="no")], "out of date"),
    "a queue": ([vgpus(), waiting({VGPU: 1}, scheduler="volcano")], "queue"),
    "a group's spread": ([vgpus(), waiting({VGPU: 1}, scheduler="volcano", annotations=SPREAD)], "do not share a card"),
    "no second share that would make room": (
        [vgpus(), running(volcano_pod("a", ("g0", 1, 0), ("g0", 1, 0))), waiting({VGPU: 2}, scheduler="volcano")],
        None,
    ),
    "a second share": (
        [
            vgpus(),
            running(volcano_pod("a", ("g0", 1, 0), ("g0", 20000, 0))),
            waiting({VGPU: 2, VGPU_MEMORY: 9000}, scheduler="volcano"),
        ],
        "overlooks",
    ),
}


@pytest.mark.parametrize("case", NOT_CHECKED)
def test_what_could_change_the_answer_is_listed(why, case):
    items, words = NOT_CHECKED[case]
    listed = why(*items)["not_checked"]
    assert words in "; ".join(listed) if words else listed == []


def test_the_schedulers_message_comes_with_every_cause(why):
    assert why(gpus(), *FULL, waiting(SMALL, said="2/2 CardInsufficientMemory"))["scheduler_message"].startswith("2/2")


def test_a_search_through_too_many_orders_gives_up_and_says_so(why, monkeypatch):
    monkeypatch.setattr(fitting, "_MOST_STEPS", 1)
    assert "the order in which" in why(gpus(), several(8000, 8000, 8000))["not_checked"][0]


def test_pods_of_many_sizes_are_not_each_tried_on_every_node(ask, monkeypatch):
    tried = []
    monkeypatch.setattr(fitting, "fit", lambda *given, fit=fitting.fit: tried.append(1) or fit(*given))
    nodes = [gpus(name=f"node-{i}") for i in range(50)]
    holders = [
        with_spec(held(f"{card}-{i}", card, 20000 + 50 * (i != 30)), nodeName=f"node-{i}")
        for i in range(50)
        for card in ("g0", "g1")
    ]
    pods = [pod(f"p{i}", {GPU: 1, MEMORY: 5000 + 500 * i}, schedulerName="hami-scheduler") for i in range(50)]
    answers = ask("why", [*nodes, *holders, *pods], "-o", "json").json["pods"]
    assert "4576 MiB on device 0 of node-30" in answers[0]["message"]
    assert (len(answers), len(tried)) == (50, 50)
