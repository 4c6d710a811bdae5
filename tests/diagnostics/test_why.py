"""`why` and `capacity` on saved clusters."""

import json

import pytest

from tests.diagnostics.test_inspect import GPU_REGISTER, chip_register, node, running
from tests.support.pods import B3, CORE, GPU, LOCK, NEURON, ascend_pod, container, gpu_pod, neuron_pod, pod

MEMORY, CORES = "nvidia.com/gpumem", "nvidia.com/gpucores"


def gpus(count=4, extra=None, name="node-1", **changes):
    card = {"count": count, "devmem": 24576, "devcore": 100, "type": "NVIDIA A10", "health": True}
    listed = [card | {"id": f"g{i}", "index": i, "numa": i} | (changes if i else {}) for i in (0, 1)]
    made = node({GPU_REGISTER: json.dumps(listed), **(extra or {})}, {GPU: count * sum(c["health"] for c in listed)})
    return made | {"metadata": made["metadata"] | {"name": name, "labels": {"pool": name}}}


def held(name, card, memory, cores=0):
    return running(gpu_pod(name, (card, memory, cores)))


def waiting(*limits, said="", scheduler="hami-scheduler", **more):
    conditions = [{"type": "PodScheduled", "status": "False", "message": said}]
    return pod("p", *limits, schedulerName=scheduler, **more) | {
        "status": {"phase": "Pending", "conditions": conditions}
    }


def failed(reason, message):
    return running(pod("p", {GPU: 1})) | {"status": {"phase": "Failed", "reason": reason, "message": message}}


SMALL = {GPU: 1, MEMORY: 1000}
QUOTA = {"kind": "ResourceQuota", "metadata": {"namespace": "default"}, "spec": {"hard": {f"limits.{MEMORY}": "5k"}}}
FAULT = {"hami-plugin.io/devices": json.dumps([{"id": "g1", "vendor": "nvidia", "fault": "XID 79"}])}
MIG = {"mode": "mig", "migProfiles": [{"memoryMB": 12000, "placements": [{"start": 0, "size": 2}]}]}
TAKEN = {"hami.io/vgpu-mig-allocations": json.dumps([{"gpuUUID": "g1", "placement": {"start": 1, "size": 1}}])}
CASES = {
    "LargerThanAnyDevice": ([gpus(), waiting({GPU: 1, MEMORY: 30000})], "30000 MiB, and the largest device has 24576"),
    "MemoryFragmented": (
        [gpus(), held("a", "g0", 15000), held("b", "g1", 14576), waiting({GPU: 1, MEMORY: 12000})],
        "19576 MiB are free in all, but the largest piece that it could use is 10000 MiB on device 1 of node-1, "
        "where the rest is held by default/b",
    ),
    "MemoryFull": ([gpus(), held("a", "g0", 24000), held("b", "g1", 24000), waiting({GPU: 1})], "24576 MiB; 1152"),
    "MemoryFull by its own containers": ([gpus(), waiting(*(container({GPU: 1}, name) for name in "abc"))], "0 MiB"),
    "MemoryFragmented by placements": (
        [
            gpus(**MIG),
            held("a", "g0", 24576),
            running(pod("m", {}, annotations=gpu_pod("m", ("g1", 1, 0))["metadata"]["annotations"] | TAKEN)),
            waiting(SMALL),
        ],
        "1000 MiB",
    ),
    "CoresFull": (
        [gpus(), held("a", "g0", 1, 80), held("b", "g1", 1, 80), waiting(SMALL | {CORES: 30})],
        "has 20 free",
    ),
    "CoresFull alone": ([gpus(), held("a", "g0", 1), held("b", "g1", 1), waiting(SMALL | {CORES: 100})], "100 cores"),
    "SharesFull": ([gpus(1), held("a", "g0", 1), held("b", "g1", 1), waiting(SMALL)], "all its 1 shares"),
    "SelectorMismatch type": (
        [gpus(), waiting(SMALL, annotations={"nvidia.com/use-gputype": "H100"})],
        "gputype: H100",
    ),
    "SelectorMismatch id": ([gpus(), waiting(SMALL, annotations={"nvidia.com/nouse-gpuuuid": "g0, g1"})], "g0, g1"),
    "SelectorMismatch node": ([gpus(), waiting(SMALL, nodeSelector={"pool": "other"})], "nodeSelector"),
    "SelectorMismatch soft": (
        [node(chip_register(4), {B3: 8}), waiting({B3: 1}, annotations={"huawei.com/vnpu-mode": "hami-core"})],
        "vnpu-mode",
    ),
    "TooManyDevices": ([gpus(), waiting({GPU: 3, MEMORY: 1})], "3 devices, and the largest node, node-1, has 2"),
    "NoLinkedSet numa": ([gpus(), waiting({GPU: 2}, annotations={"nvidia.com/numa-bind": "true"})], "2 free devices"),
    "NoLinkedSet neuron": (
        [node({}, {NEURON: 6, CORE: 12}), running(neuron_pod("a", CORE, 1, {1: 1})), waiting({NEURON: 4})],
        "4 free devices",
    ),
    "DeviceFaulty": ([gpus(extra=FAULT, health=False), waiting({GPU: 2})], "unhealthy: XID 79"),
    "DeviceCordoned": ([gpus(extra={"hami.io/device-cordon": "g1"}), waiting({GPU: 2})], "device 1 of node-1"),
    "QuotaExceeded": ([gpus(), QUOTA, held("a", "g0", 4500), waiting(SMALL)], "holds 4500 of 5000"),
    "StuckLock": ([gpus(extra={LOCK: "2020-01-01T00:00:00Z"}), waiting(SMALL)], "is stale"),
    "WebhookMissed": ([gpus(), waiting(SMALL, scheduler="default-scheduler")], "default scheduler"),
    "NoSuchResource": ([gpus(), waiting({B3: 1})], f"no node offers {B3}"),
    "NoSuchResource slip": ([gpus(), waiting({"nvidia.com/gpus": 1})], "no node offers nvidia.com/gpus"),
    "Refused": ([gpus(), failed("UnexpectedAdmissionError", "rpc: hami-plugin refuses it")], "hami-plugin refuses it"),
    "KubeletRejected": ([gpus(), failed("UnexpectedAdmissionError", "no healthy devices")], "no healthy devices"),
    "WouldFit": ([gpus(), waiting(SMALL, said="Insufficient cpu")], 'node-1; the scheduler says: "Insufficient cpu"'),
    "WouldFit after an init container": ([gpus(), waiting({GPU: 2}, init=[container({GPU: 2}, "i")])], "node-1"),
    "MemoryFragmented by templates": (
        [
            node(chip_register(4), {B3: 8}),
            *(running(ascend_pod(f"{chip}{i}", chip)) for chip in ("chip0", "chip1") for i in range(3)),
            waiting({B3: 1, f"{B3}-memory": 17000}),
        ],
        "asks for 32768 MiB",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_cause(ask, case):
    items, words = CASES[case]
    result = ask("why", items, "-o", "json")
    (answer,) = result.json["pods"]
    assert (result.status, answer["name"], answer["cause"]) == (1, "p", case.split()[0])
    assert words in answer["message"]
    assert answer["remedy"]


def test_pods_are_chosen_as_kubectl_chooses_them(ask):
    other = waiting(SMALL)
    other["metadata"] |= {"name": "q", "namespace": "team", "labels": {"app": "x"}}
    items = [gpus(), waiting(SMALL), other, held("a", "g0", 1), pod("no-device", {})]

    def names(*arguments):
        return [(each["name"], each["cause"]) for each in ask("why", items, "-o", "json", *arguments).json["pods"]]

    assert names("-A") == [("p", "WouldFit"), ("q", "WouldFit")]
    assert names("-n", "team") == names("-l", "app in (x,y),!other") == names("q") == [("q", "WouldFit")]
    assert (names("a"), ask("why", items, "a").status) == ([("a", "NotADeviceProblem")], 0)
    assert "no pod 'q' in default" in ask("why", items, "q", "-n", "default").err
    assert "default/p, team/q: WouldFit" in ask("why", items).out
    assert "wait for a node: 2. `kubectl hami why -A`" in ask("inspect", items).out


def test_capacity_totals_by_model_and_says_where_a_request_fits(ask):
    items = [gpus(name=f"node-{n}") for n in (10, 2)] + [gpus(health=False), held("a", "g0", 20000)]
    (total,) = ask("capacity", items, "-o", "json").json["models"]
    wanted = {"nodes": 3, "devices": 6, "unavailable": 1, "shares_free": 19, "memory_free_mib": 5 * 24576 - 20000}
    assert wanted.items() <= total.items()

    def nodes(*arguments):
        return [each["node"] for each in ask("capacity", items, "-o", "json", *arguments).json["fits"]]

    assert nodes("--memory=20Gi") == nodes("--memory=1000", "--count=2") == ["node-2", "node-10"]
    assert nodes("--memory=4GiB", "-l", "pool!=node-2") == ["node-1", "node-10"]
    assert nodes("--memory=1Gi", "--model=h100") == []
    assert (ask("capacity", items, "--memory=25Gi").status, ask("capacity", items, "--memory=lots").status) == (1, 2)


@pytest.mark.parametrize("command", ["inspect", "inspect node-1", "capacity --memory=1Gi"])
def test_tables_fit_80_columns_and_have_no_colour_in_a_pipe(ask, command):
    long = [held(f"a-deployment-with-a-long-name-7d9f8b6c5d-{i}", "g0", 100) for i in range(4)]
    shown = ask(command.split()[0], [*(gpus(name=f"node-{n}") for n in range(1, 200)), *long], *command.split()[1:]).out
    assert max(map(len, shown.splitlines())) <= 80
    assert len(shown.splitlines()) < 210
    assert "\x1b" not in shown


def test_help_is_short_and_has_an_example(cli, capsys):
    with pytest.raises(SystemExit):
        cli("clear-fault", "--help")
    shown = capsys.readouterr().out
    assert (len(shown.splitlines()) < 20, "Example:" in shown) == (True, True)
    assert all(word in cli("completion", "bash").out for word in ("uncordon", "--idle", "--state-dir"))


def test_without_a_kubeconfig_a_person_is_told_what_kubectl_needs(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    said = cli("why").err
    assert ("~/.kube/config" in said, "service account" in said) == (True, False)


def test_nodes_with_stale_locks_do_not_end_the_search(ask):
    locked = [gpus(extra={LOCK: "2020-01-01T00:00:00Z"}, name=f"node-{n}") for n in range(25)]
    (answer,) = ask("why", [*locked, gpus(name="node-99"), waiting(SMALL)], "-o", "json").json["pods"]
    assert (answer["cause"], answer["nodes"]) == ("WouldFit", ["node-99"])
