"""Choosing how the container runtime learns of a container's GPUs, and checking the toolkit for it."""

import json

import pytest

from hami_plugin.vendors import runtimes
from tests.support.gpu_operator import DROP_IN, HOME, READY, SPEC, containerd, lay_out, operator
from tests.support.pods import cards, gpu_pod

MAIN, K3S = "/etc/containerd/config.toml", "/var/lib/rancher/k3s/agent/etc/containerd/config.toml"
HOSTS_OWN = "/usr/bin/nvidia-container-runtime"
TOOLKIT_CONFIG = f"{HOME}/.config/nvidia-container-runtime/config.toml"
HOOK = {"/usr/share/containers/oci/hooks.d/oci-nvidia-hook.json": '{"hook": {"path": "nvidia-container-runtime-hook"}}'}
ON_CRIO = {MAIN: None, DROP_IN: None, "/etc/crio/crio.conf": '[crio.runtime]\ndefault_runtime = "crun"'}
CRIO_DEFAULT = f'[crio.runtime]\ndefault_runtime = "gpu"\n[crio.runtime.runtimes.gpu]\nruntime_path = "{HOSTS_OWN}"'
DOCKER_DEFAULT = json.dumps({"default-runtime": "nvidia", "runtimes": {"nvidia": {"path": HOSTS_OWN}}})
CDI, ENVVAR = {"cdi-annotations", "cdi-cri"}, {"envvar"}
HOSTS = {
    "operator": (operator(), CDI),
    "operator with NRI": (operator() | {DROP_IN: None, MAIN: None}, CDI),
    "operator on CRI-O": (operator() | ON_CRIO, CDI),
    "operator in another folder": (operator(home="/opt/gpu/toolkit"), CDI),
    "operator whose CDI runtime is the default": (operator(default="nvidia"), CDI),
    "operator after a reboot": (operator() | {SPEC: None}, CDI),
    "operator that reinstalls its toolkit": (operator() | {TOOLKIT_CONFIG: None, DROP_IN: None, MAIN: None}, CDI),
    "operator with CDI on and the runtime in legacy mode": (operator() | {TOOLKIT_CONFIG: ""}, CDI),
    "operator beside a hook that containerd ignores": (operator() | HOOK, CDI),
    "operator beside a broken config": (operator() | {"/etc/containerd/conf.d/z.toml": "[["}, CDI),
    "operator beside configs of odd shapes": (operator() | {K3S: "plugins = 1", "/etc/docker/daemon.json": "[]"}, CDI),
    "operator whose default runtime knows UUIDs": (operator(default="nvidia", kind="nvidia.com/gpu"), ENVVAR),
    "older operator": (operator("auto", "nvidia") | {SPEC: None}, ENVVAR),
    "older operator with its CDI option": (operator("auto", "nvidia"), ENVVAR),
    "older operator with a RuntimeClass": (operator("auto"), ENVVAR),
    "host's default runtime": (operator() | {DROP_IN: containerd("nvidia", "true", HOSTS_OWN)}, ENVVAR),
    "CRI-O's default runtime": (operator() | ON_CRIO | {"/etc/crio/crio.conf.d/99-gpu.conf": CRIO_DEFAULT}, ENVVAR),
    "operator beside a Docker that the kubelet does not use": (
        operator() | {"/etc/docker/daemon.json": DOCKER_DEFAULT},
        CDI,
    ),
    "CRI-O's hook": (operator() | ON_CRIO | HOOK, ENVVAR),
    "k3s with a RuntimeClass": ({K3S: containerd(cdi="true", program=HOSTS_OWN), "/usr/bin/nvidia-ctk": ""}, ENVVAR),
    "k3s after the operator was removed": (
        operator() | {SPEC: None, DROP_IN: None, K3S: containerd(program=HOSTS_OWN)},
        ENVVAR,
    ),
    "no config in a known place": ({}, ENVVAR),
}


def strategies(gpu):
    grant = gpu.grant(gpu_pod("p", (cards(gpu.machine)[0], 1000, 0)))
    used = {
        "envvar": grant.env.get("NVIDIA_VISIBLE_DEVICES"),
        "cdi-annotations": grant.annotations,
        "cdi-cri": grant.cdi_devices,
    }
    return {strategy for strategy, value in used.items() if value}


@pytest.mark.parametrize("host", HOSTS)
def test_the_default_suits_the_host(bench, host):
    files, expected = HOSTS[host]
    gpu = bench("t4")
    lay_out(gpu.machine, files)
    assert strategies(gpu) == expected
    assert expected == ENVVAR or gpu.vendor.diagnose() == []


@pytest.mark.parametrize(
    "setting",
    [
        {"device_list_strategy": "envvar"},
        {"config": {"version": "v1", "flags": {"plugin": {"deviceListStrategy": "envvar"}}}},
    ],
)
def test_a_given_strategy_wins_and_doctor_says_when_it_cannot_work(bench, setting):
    gpu = bench("t4", **setting)
    lay_out(gpu.machine, operator())
    assert strategies(gpu) == ENVVAR
    (problem,) = gpu.vendor.diagnose()
    assert (problem.code, "--device-list-strategy" in problem.message) == ("RuntimeNotConfigured", True)


def test_a_change_of_the_set_up_is_followed(bench):
    gpu = bench("t4")
    assert strategies(gpu) == ENVVAR
    lay_out(gpu.machine, operator())
    assert strategies(gpu) == CDI
    lay_out(gpu.machine, operator("auto", "nvidia"))
    assert strategies(gpu) == ENVVAR


def test_cards_of_a_host_driver_wait_for_the_operators_toolkit(bench):
    gpu = bench("t4")
    lay_out(gpu.machine, {READY: None, MAIN: containerd()})
    assert not gpu.scan().resources
    assert "toolkit-ready" in gpu.problems["DriverUnreachable"]
    lay_out(gpu.machine, operator())
    assert strategies(gpu) == CDI
    lay_out(gpu.machine, {READY: None, DROP_IN: None})  # its pod restarts
    assert (strategies(gpu), gpu.problems) == (CDI, {})


def test_a_host_with_its_own_runtime_does_not_wait_for_the_operator(bench):
    gpu = bench("t4")
    lay_out(gpu.machine, {READY: None, MAIN: containerd("nvidia", program=HOSTS_OWN)})
    assert strategies(gpu) == ENVVAR


def test_a_drop_in_overrides_enable_cdi(bench):
    gpu = bench("t4")
    lay_out(gpu.machine, operator())
    assert runtimes.why_no_cdi(gpu.host) is None
    lay_out(gpu.machine, {DROP_IN: None})
    gpu.scan()
    assert ["enable_cdi = false" in problem.message for problem in gpu.vendor.diagnose()] == [True]


@pytest.mark.parametrize(
    ("version", "arguments", "expected"),
    [
        ("1.15.0", ["--device-list-strategy=cdi-cri"], [("fault", "1.16.0")]),
        ("1.9.0", ["--scheduler=dra"], [("fault", "1.16.0")]),
        ("1.16.0-rc.1", ["--device-list-strategy=cdi-cri"], []),
        ("1.17.8", ["--device-list-strategy=cdi-cri", "--gdrcopy-enabled"], [("warning", "1.18.0")]),
        ("1.17.8", ["--device-list-strategy=cdi-cri", "--imex-channel-ids=0"], [("fault", "1.18.0")]),
        ("1.18.0", ["--device-list-strategy=cdi-cri", "--imex-channel-ids=0"], []),
        ("1.6.0", [], [("fault", "1.7.0")]),
        ("1.15.0", [], []),
        ("unknown", ["--device-list-strategy=cdi-cri"], [("warning", "1.16.0")]),
    ],
)
def test_doctor_checks_the_toolkits_version(bench, cli, version, arguments, expected):
    gpu = bench("t4")
    with gpu.machine.edit() as state:
        state["nvidia"]["toolkit"] = version
    checks = json.loads(cli("doctor", "-o", "json", f"--simulate={gpu.machine.folder}", *arguments).out)["checks"]
    found = [check for check in checks if check["name"] == "nvidia ToolkitVersion"]
    assert [check["status"] for check in found] == [status for status, _ in expected]
    assert all(least in check["message"] for check, (_, least) in zip(found, expected, strict=True))


@pytest.mark.parametrize("scheduler", ["hami", "dra"])
def test_doctor_says_once_that_cdi_is_off(bench, cli, scheduler):
    gpu = bench("t4")
    lay_out(gpu.machine, operator() | {DROP_IN: None})
    said = cli("doctor", "-o", "json", f"--simulate={gpu.machine.folder}", f"--scheduler={scheduler}").out
    assert said.count("enable_cdi = false") == 1


@pytest.mark.parametrize(
    ("arguments", "value", "reason"),
    [
        ([], ["cdi-annotations", "cdi-cri"], "the GPU Operator has set this node up for CDI"),
        (["--device-list-strategy=envvar"], ["envvar"], "set explicitly"),
        (["--scheduler=dra"], ["cdi-cri"], "DRA"),
    ],
)
def test_config_and_doctor_show_the_choice_and_its_reason(bench, cli, arguments, value, reason):
    gpu = bench("t4")
    lay_out(gpu.machine, operator())
    arguments = ["-o", "json", f"--simulate={gpu.machine.folder}", *arguments]
    setting = {"scope": "nvidia", "key": "device list strategy", "value": value, "origin": reason}
    assert setting in json.loads(cli("config", *arguments).out)["settings"]
    check = {"name": "nvidia device list strategy", "status": "ok", "message": f"{', '.join(value)} ({reason})"}
    assert check in json.loads(cli("doctor", *arguments).out)["checks"]
