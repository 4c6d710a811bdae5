"""Where `capacity` says that a request fits: node filters, and the sizes that a webhook allows."""

import json

import pytest

from tests.diagnostics.test_inspect import chip_register, node, running
from tests.diagnostics.test_waiting import PROFILES, TAINT, offering, unscheduled, with_spec
from tests.diagnostics.test_why import gpus, held
from tests.support.pods import B3, GPU, pod


def chips(word, memory):
    register = {key: value.replace("65536", str(memory)) for key, value in chip_register(4, word).items()}
    return node(register, {f"huawei.com/{word}": 8})


HARD = node(chip_register(4), {B3: 8})
SOFT = node(chip_register(4) | {"hami-vnpu-core": "true"}, {B3: 8})
TAINTED = with_spec(gpus(), taints=[TAINT])
CASES = {
    "cordoned": ([with_spec(gpus(), unschedulable=True)], "--count=1", False, "cordoned"),
    "tainted": ([TAINTED], "--tolerate=team=b", False, "taint team=a:NoSchedule"),
    "tolerated": ([TAINTED], "--tolerate=other --tolerate=team", True, ""),
    "tainted by resource": ([with_spec(gpus(), taints=[TAINT | {"key": GPU}])], "--count=1", True, "must tolerate"),
    "no cpu": ([gpus(), running(pod("a", {"cpu": 7}))], "--cpu=1500m", False, "too little free cpu"),
    "enough cpu": ([gpus(), running(pod("a", {"cpu": 7}))], "--cpu=1", True, ""),
    "no host memory": ([offering(gpus(), memory="8Gi")], "--host-memory=9Gi", False, "too little free memory"),
    "no pod": ([offering(gpus(), pods="1"), held("a", "g0", 1)], "--count=1", False, "no room for another pod"),
    "no plugin": ([offering(gpus(), **{GPU: "0"})], "--count=1", False, f"allocatable {GPU} is 0"),
    "counted": ([unscheduled(), running(pod("a", {GPU: 4}))], "--count=1", False, f"too little free {GPU}"),
    "partitions beside cards": ([gpus(**PROFILES)], "--memory=1Gi --count=2", True, "must set nvidia.com/vgpu-mode"),
    "rounded": ([HARD], "--memory=10Gi", True, "rounded to 16384 MiB"),
    "parts of several": ([HARD], "--memory=10Gi --count=2", False, "must take them whole"),
    "rounded down": ([chips("Ascend310P", 21527)], "--memory=24Gi", True, "rounded to 21527 MiB"),
    "one of a pair": ([chips("Ascend910C", 65536)], "--count=1", True, "the pod gets 2 devices"),
    "an odd number": ([chips("Ascend910C", 65536)], "--count=3", False, "in pairs"),
    "several whole": ([HARD], "--memory=40Gi --count=2", True, "rounded to 65536 MiB"),
    "cores of a template": ([HARD], "--memory=10Gi --cores=10", False, "cores can be asked for only"),
    "soft": ([SOFT], "--memory=10Gi --cores=10 --count=2", True, "huawei.com/vnpu-mode: hami-core"),
}


@pytest.mark.parametrize("case", CASES)
def test_each_rule(ask, case):
    items, flags, fits, words = CASES[case]
    result = ask("capacity", items, "-o", "json", *flags.split())
    (entry,) = result.json["fits" if fits else "ruled_out"]
    assert (result.status, result.json["ruled_out" if fits else "fits"]) == (int(not fits), [])
    said = entry["note" if fits else "reason"]
    assert words in said if words else not said
    assert words in ask("capacity", items, *flags.split()).out


def test_only_nodes_in_service_count_as_free(ask):
    not_ready = {"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}
    items = [
        TAINTED,
        with_spec(gpus(name="cordoned"), unschedulable=True),
        with_spec(gpus(name="not-ready"), taints=[not_ready]),
        offering(gpus(name="no-plugin"), **{GPU: "0"}),
    ]
    (total,) = ask("capacity", items, "-o", "json").json["models"]
    assert (total["devices"], total["unavailable"], total["memory_free_mib"]) == (8, 6, 2 * 24576)


def test_the_largest_piece_of_a_partitioned_card_is_a_partition(ask):
    (total,) = ask("capacity", [gpus(**PROFILES), held("a", "g0", 24576)], "-o", "json").json["models"]
    assert total["largest_free_mib"] == 6000


def test_under_dra_a_reserved_card_is_counted_under_its_own_name(ask):
    card = {"vendor": "nvidia", "count": 1, "resource": "hami-core-gpu.project-hami.io", "memory": 100}
    cards = [card | {"id": name, "published_as": name, "reserved_as": name} for name in ("example.com/v100", "b")]
    cards[1]["reserved_as"] = ""
    items = [node({"hami-plugin.io/devices": json.dumps(cards)}, {})]
    notes = {
        place["resource"]: place["note"] for place in ask("capacity", items, "--count=1", "-o", "json").json["fits"]
    }
    assert notes == {
        card["resource"]: "",
        "example.com/v100": "the claim must select the resourceName example.com/v100",
    }
    assert ask("capacity", items, "--count=2").status == 1


def test_what_was_not_checked_is_listed(ask):
    def not_checked(items, *flags):
        return "; ".join(ask("capacity", items, "-o", "json", "--count=1", *flags).json["not_checked"])

    assert ("CPU" in not_checked([gpus()]), "CPU" in not_checked([gpus()], "--cpu=1")) == (True, False)
    assert ("does not list" in not_checked([node({}, {GPU: 1})]), "does not list" in not_checked([gpus()])) == (
        True,
        False,
    )


@pytest.mark.parametrize("flag", ["--cpu=lots", "--host-memory=-1", "--tolerate=a=b:Sometimes"])
def test_a_bad_amount_or_taint_is_refused(ask, flag):
    result = ask("capacity", [gpus()], flag)
    assert (result.status, "must be" in result.err) == (2, True)
