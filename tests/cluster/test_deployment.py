"""The real Dockerfile, manifest and chart. Only images and host networking are changed."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from hami_plugin import __version__
from hami_plugin.simulation.stage import wait_for
from tests.cluster.images import IMAGE, LIMITER_IMAGE, ROOT, SYSTEM, add_hamis_device_config, helm
from tests.cluster.node import HOST_PROGRAMS, PLUGINS, sh
from tests.cluster.schedulers import Hami, device_config
from tests.support.other_plugin import OtherPlugin
from tests.support.pods import B3, GPU, ascend_pod, cards, chips, gpu_pod, pod

REGISTER = "hami.io/node-nvidia-register"


def localised(text):
    objects = [each for each in yaml.safe_load_all(text) if each]
    for each in objects:
        if each["kind"] in ("DaemonSet", "Pod"):
            spec = each["spec"]["template"]["spec"] if each["kind"] == "DaemonSet" else each["spec"]
            spec["hostNetwork"] = True
            for container in spec["containers"]:
                container["image"] = IMAGE if "/hami-plugin:" in container["image"] else LIMITER_IMAGE
                container.pop("ports", None)  # on the host's network they would be host ports, and forbid a surge
                probe_through_a_socket(container)
    return objects


def probe_through_a_socket(container):
    """Does what the chart does on the host's network, where the old daemon would answer the new one's HTTP probes."""
    socket = "/tmp/probe.sock"
    probes = [container[kind] for kind in ("readinessProbe", "livenessProbe") if "httpGet" in container.get(kind, {})]
    for probe in probes:
        probe["exec"] = {"command": ["python3", "-m", "hami_plugin.daemon.probe", socket, probe.pop("httpGet")["path"]]}
    if probes:
        container["env"].append({"name": "HAMI_PLUGIN_PROBE_SOCKET", "value": socket})


def inside(*command):
    return sh(*SYSTEM, "exec", "daemonset/hami-plugin", "--", *command)


def test_the_manifest_from_install_through_upgrade_to_rollback(host):
    node = host
    per_node = {"node-config.yaml": "nodes: [{name: node-1, filterDevices: {index: [7]}}]"}
    metadata = {"name": "hami-device-node-config", "namespace": "kube-system"}
    node.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": per_node})
    add_hamis_device_config(node)
    node.apply(*localised((ROOT / "daemonset.yaml").read_text()))
    assert not node.api.request("GET", "/api/v1/pods")["items"]
    sh("kubectl", "label", "node", node.name, "hami-plugin.io/enabled=true", "gpu=on")
    sh(*SYSTEM, "rollout", "status", "daemonset/hami-plugin", "--timeout=180s")
    node.wait_allocatable(B3, 28)
    assert node.run(ascend_pod("npu", chips(node.machine)[2])).env["ASCEND_VNPU_SPECS"] == "vir05_1c_16g"
    assert node.run(gpu_pod("gpu", (cards(node.machine)[0], 3000, 30))).env["CUDA_DEVICE_MEMORY_LIMIT_0"] == "3000m"
    assert [file.read_text() for file in Path("/usr/local/vgpu").glob("hami-plugin/*/libvgpu.so")] == ["from the image"]
    assert node.pod_annotations("npu")["hami.io/bind-phase"] == "success"
    assert any("nvidia: running on built-in values" in message for message in node.events("Configured"))
    assert inside("sh", "-c", f"test -e {sys.executable} || echo absent") == "absent\n"
    assert "every permission is there" in inside("hami-plugin", "doctor")
    assert "filterDevices.index" in inside("hami-plugin", "config")
    assert chips(node.machine)[0] in inside("hami-plugin", "discover", "-o", "wide")
    assert "default/npu" in inside("hami-plugin", "inspect", node.name)
    assert "default/gpu" in inside("hami-plugin", "top")
    assert "default/gpu" in sh("kubectl", "hami", "top", "-l", "gpu=on")

    def served_ports():
        selector = "app.kubernetes.io/component=hami-device-plugin"
        slices = json.loads(sh(*SYSTEM, "get", "endpointslices", "-l", selector, "-o", "json"))["items"]
        return [(port["name"], port["port"]) for each in slices for port in each["ports"] or ()]

    assert wait_for(served_ports, "the controller to fill the Service's endpoints", 90) == [("monitorport", 9396)]
    account = "--as=system:serviceaccount:kube-system:hami-plugin"
    for verb in ("get secrets", "delete pods", "list configmaps", "get configmaps"):
        assert sh("kubectl", "auth", "can-i", *verb.split(), "-n", "kube-system", account, check=False) == "no\n"

    def daemons():
        return sh(*SYSTEM, "get", "pods", "-l", "app.kubernetes.io/name=hami-plugin", "-o", "name").split()

    (old,), register = daemons(), node.annotations()["hami.io/node-register-Ascend910B3"]
    sh(*SYSTEM, "rollout", "restart", "daemonset/hami-plugin")
    wait_for(lambda: len(daemons()) == 2, "the new daemon beside the old one")
    node.run(ascend_pod("during", chips(node.machine)[2]))
    wait_for(lambda: old not in daemons(), "the old daemon to go", 120)
    node.run(ascend_pod("after", chips(node.machine)[2]))
    assert all(node.undisturbed(name) for name in ("npu", "gpu", "during", "after"))
    assert node.annotations()["hami.io/node-register-Ascend910B3"] == register
    assert not node.events("RivalPlugin")

    def clean_up():
        text = json.dumps(localised((ROOT / "examples/cleanup.yaml").read_text().replace("NODE", node.name))[0])
        sh("kubectl", "apply", "-f", "-", stdin=text)
        phase = ("get", "pod", "hami-plugin-cleanup", "-o", "jsonpath={.status.phase}")
        wait_for(lambda: sh(*SYSTEM, *phase) in ("Succeeded", "Failed"), "the clean-up", 90)
        said = sh(*SYSTEM, "logs", "hami-plugin-cleanup")
        sh(*SYSTEM, "delete", "pod", "hami-plugin-cleanup")
        return said

    assert "Nothing was removed" in clean_up()
    sh("kubectl", "label", "node", node.name, "hami-plugin.io/enabled-")
    wait_for(lambda: not daemons(), "the daemon to leave", 60)
    assert "Removed hami.io/node-nvidia-register" in clean_up()
    assert not [key for key in node.annotations() if "hami" in key]
    with contextlib.closing(
        OtherPlugin(PLUGINS, "nvidia-gpu.sock", GPU, [f"{cards(node.machine)[0]}-{i}" for i in range(10)])
    ):
        node.wait_allocatable(GPU, 10)
        assert node.run(pod("rolled-back", {GPU: 1})).env["SERVED_BY"] == "other"
    assert all(node.undisturbed(name) for name in ("npu", "gpu"))


def test_the_chart_installs_and_a_pod_gets_its_share(host):
    node = host
    values = ("image.repository=localhost/hami-plugin", "image.tag=test", "hostNetwork=true", "vendors={ascend}")
    values += ("configMaps.device={}", "configMaps.node={}")  # the installer says that there are none
    sh(
        "helm",
        "install",
        "hami-plugin",
        ROOT / "charts/hami-plugin",
        "-n",
        "kube-system",
        *(f"--set={each}" for each in values),
    )
    node.cleanups.callback(sh, "helm", "uninstall", "hami-plugin", "-n", "kube-system")
    sh("kubectl", "label", "node", node.name, "hami-plugin.io/enabled=true")
    node.wait_allocatable(B3, 32, 180)
    assert node.run(ascend_pod("p", chips(node.machine)[6])).env["ASCEND_VISIBLE_DEVICES"] == "6"
    assert not node.allocatable(GPU)


def test_beside_a_hami_release_of_another_name_it_reads_its_config_or_stops(host):
    node, there = host, ("kubectl", "-n", "hami-system")
    node.simulate("pcie").install(HOST_PROGRAMS)
    sh("kubectl", "create", "namespace", "hami-system")
    config = device_config()
    config["nvidia"]["deviceSplitCount"] = 4
    hiding = {"nodeconfig": [{"name": node.name, "filterdevices": {"index": [0]}}]}
    for name, component, data in (
        ("vgpu-hami-scheduler-device", "hami-scheduler", {"device-config.yaml": yaml.safe_dump(config)}),
        ("vgpu-hami-device-plugin", "hami-device-plugin", {"config.json": json.dumps(hiding)}),
    ):
        metadata = {"name": name, "namespace": "hami-system", "labels": {"app.kubernetes.io/component": component}}
        node.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
    assert "install with -n hami-system" in helm("install", "kube-system")
    sh("kubectl", "label", "node", node.name, "hami-plugin.io/enabled=true")

    manifest = json.dumps(
        {"apiVersion": "v1", "kind": "List", "items": localised((ROOT / "daemonset.yaml").read_text())}
    )
    sh("kubectl", "apply", "-f", "-", stdin=manifest)
    assert "--set configMaps.device=NAME" in wait_for(lambda: node.events("ConfigNotFound"), "the remedy", 180)[0]
    doctor = sh(*SYSTEM, "exec", "daemonset/hami-plugin", "--", "hami-plugin", "doctor", check=False)
    assert ("FAULT   nvidia ConfigNotFound" in doctor, REGISTER in node.annotations()) == (True, False)
    sh("kubectl", "delete", "--cascade=foreground", "-f", "-", stdin=manifest)

    # Rendered without a cluster, in the right namespace: it waits until it is told the release's device config.
    values = ("vendors={nvidia}", "limiters.nvidia.enabled=false")
    blind = helm("template", "hami-system", *values)
    sh("kubectl", "apply", "-f", "-", stdin=blind)
    logs = (*there, "logs", "daemonset/ours")
    wait_for(lambda: "ConfigNotFound" in sh(*logs, check=False), "the daemon to hold back", 180, every=0.5)
    assert (REGISTER in node.annotations(), node.allocatable(GPU)) == (False, 0)
    sh("kubectl", "delete", "--cascade=foreground", "-f", "-", stdin=blind)
    told = helm("template", "hami-system", *values, "configMaps.device=vgpu-hami-scheduler-device")
    sh("kubectl", "apply", "-f", "-", stdin=told)
    node.wait_allocatable(GPU, 28, 180)
    sh("kubectl", "delete", "--cascade=foreground", "-f", "-", stdin=told)
    node.wait_allocatable(GPU, 0, 180)
    for remembered in Path("/var/lib/hami-plugin").glob("*.json"):
        remembered.unlink()

    assert "STATUS: deployed" in helm("install", "hami-system", *values)
    node.cleanups.callback(sh, "helm", "uninstall", "ours", "-n", "hami-system")
    node.wait_allocatable(GPU, 28, 180)
    if os.environ.get("HAMI_SCHEDULER"):
        hami = Hami(node, config=config)
        assert hami.run(pod("all", {GPU: 7})).env["NVIDIA_VISIBLE_DEVICES"].count("GPU-") == 7
        assert hami.keeps_waiting(hami.submit(pod("on-the-hidden-card", {GPU: 1})))

    sh("kubectl", "label", "node", node.name, "hami-plugin.io/enabled-")
    sh(*there, "wait", "--for=delete", "pod", "-l", "app.kubernetes.io/name=ours", "--timeout=90s")
    cleanup = helm(
        "template", "hami-system", *values, f"cleanupNode={node.name}", more=("-s", "templates/cleanup.yaml")
    )
    sh("kubectl", "apply", "-f", "-", stdin=cleanup)
    sh(*there, "wait", "--for=jsonpath={.status.phase}=Succeeded", "pod/ours-cleanup", "--timeout=90s")
    sh(*there, "delete", "pod", "ours-cleanup")
    assert REGISTER not in node.annotations()


def test_the_chart_takes_one_name_and_a_digest_and_refuses_a_slip(node):
    digest = "sha256:" + "0" * 64
    rendered = helm("template", "any", "configMaps.device=mine", f"image.digest={digest}", "podLabels.team=a")
    assert all(part in rendered for part in ('value: "/etc/hami-plugin/mine"', f"hami-plugin@{digest}", "team: a"))
    assert "don't meet the specifications of the schema" in helm("template", "any", "configMap.device=mine")


def test_a_cli_in_a_driver_folder_runs_with_its_libraries(node):
    root = shutil.copytree(node.cluster_dir / "image/root", node.folder / "host", symlinks=True)
    program = root / "home/kubernetes/bin/nvidia/bin/nvidia-smi"
    program.parent.mkdir(parents=True)
    program.write_text(f'#!/bin/sh\necho "0, GPU-1, $LD_LIBRARY_PATH, 23034, 00000000:01:00.0{", [N/A]" * 12}"\n')
    program.chmod(0o755)
    found = json.loads(sh(sys.executable, "-m", "hami_plugin", "discover", "-o", "json", f"--host-root={root}"))
    assert found["devices"][0]["model"].startswith("/home/kubernetes/bin/nvidia/lib64")


def test_the_manifest_is_the_chart_and_every_option_is_accepted_by_the_api(node):
    assert sh(ROOT / "scripts/render-manifest") == (ROOT / "daemonset.yaml").read_text()
    values = (
        "scheduler=volcano",
        "podMonitor.enabled=true",
        "env.HAMI_PLUGIN_POLL_INTERVAL=5",
    )
    rendered = sh(
        "helm",
        "template",
        "other",
        ROOT / "charts/hami-plugin",
        "-n",
        "kube-system",
        *(f"--set={each}" for each in values),
    )
    objects = [each for each in yaml.safe_load_all(rendered) if each]
    (monitor,) = [each for each in objects if each["kind"] == "PodMonitor"]
    assert monitor["spec"]["selector"]["matchLabels"] == {"app.kubernetes.io/name": "other"}
    objects.remove(monitor)
    assert "daemonset.apps/other created" in sh(
        "kubectl", "apply", "--dry-run=server", "-f", "-", stdin=yaml.safe_dump_all(objects)
    )
    assert "/etc/hami-plugin/volcano-vgpu-device-config" in rendered
    assert sh("kubectl", "apply", "--dry-run=server", "-f", ROOT / "examples/pods").count("created") == 5


def test_a_cli_runs_inside_a_driver_containers_root(node):
    root = node.folder / "host"
    driver = shutil.copytree(node.cluster_dir / "image/root", root / "run/nvidia/driver", symlinks=True)
    (driver / "answer").write_text("0, GPU-only-in-there, NVIDIA L4, 23034, 00000000:01:00.0" + ", [N/A]" * 12)
    (driver / "bin/nvidia-smi").write_text("#!/bin/sh\ncat /answer\n")
    (driver / "bin/nvidia-smi").chmod(0o755)
    found = json.loads(sh(sys.executable, "-m", "hami_plugin", "discover", "-o", "json", f"--host-root={root}"))
    assert [(device["id"], device["shares"]) for device in found["devices"]] == [("GPU-only-in-there", 10)]


def test_inspect_pages_through_a_live_cluster_and_reads_kubectls_output_the_same(node):
    node.start("910b3")
    node.wait_allocatable(B3, 32)
    for number in range(510):
        node.create(pod(f"a-filler-{number}", {}, schedulerName="nobody"))
    node.run(ascend_pod("z-last", chips(node.machine)[1]))
    live = sh("kubectl", "hami", "inspect", "-o", "json")
    assert [each["pod"] for each in json.loads(live)["nodes"][0]["devices"][1]["pods"]] == ["default/z-last"]
    for form in ("json", "yaml"):
        saved = sh("kubectl", "get", "nodes,pods", "-A", "-o", form)
        assert sh("kubectl", "hami", "inspect", "-o", "json", "-f", "-", stdin=saved) == live


def test_the_packaged_chart_installs_the_released_image_and_a_wrong_tag_stops_it(node):
    package = ROOT / "scripts/package-chart"
    sh(package, f"v{__version__}", "example.com/team/plugin", node.folder)
    rendered = sh("helm", "template", node.folder / f"hami-plugin-{__version__}.tgz")
    assert f"image: example.com/team/plugin:{__version__}\n" in rendered
    wrong = subprocess.run([package, "v0.0.1", "example.com/x", node.folder], capture_output=True, text=True)
    assert (wrong.returncode, "differs" in wrong.stderr) == (2, True)


def test_values_that_an_earlier_chart_lacked_take_their_defaults(node):
    absent = "service=null", "hostPID=null", "deviceClasses=null", "taskPriorities=null", "priorityClassName=null"
    absent += ("viewer=null",)
    assert helm("template", "any", "scheduler=dra", *absent) == helm("template", "any", "scheduler=dra")
    off = helm("template", "any", "scheduler=dra", "service.enabled=false", "hostPID=false", "deviceClasses=false")
    assert not [part for part in ("kind: Service\n", "hostPID: true", "kind: DeviceClass") if part in off]
