"""The commands of the install page, run as they are written and in their order, under the real HAMi scheduler."""

import os
import re
import stat
import subprocess

import yaml

from hami_plugin import __version__
from tests.cluster.conftest import peer
from tests.cluster.images import IMAGE, LIMITER_IMAGE, ROOT
from tests.cluster.network import add_pod_network
from tests.cluster.node import HOST_PROGRAMS, sh
from tests.cluster.schedulers import Hami, device_config

REPOSITORY = "registry.example.com/hami-plugin"


def commands(page):
    """Returns the shell blocks of a page by the heading that they stand under."""
    sections = re.split(r"^#+ (.*)\n", (ROOT / "docs" / page).read_text(), flags=re.MULTILINE)[1:]
    blocks = ("".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)) for text in sections[1::2])
    return {heading: block for heading, block in zip(sections[::2], blocks, strict=True) if block}


def prepare_the_cluster(node):
    """Provides what the page lists under "Before you start", and the images that a registry would serve."""
    add_pod_network(node)
    for tool in ("npu-smi", "nvidia-smi"):  # Neuron is the vendor whose pods need no runtime of its own
        (HOST_PROGRAMS / tool).unlink()
    node.simulate("inf2.24xlarge").install(HOST_PROGRAMS)
    for number in range(6):
        if not os.path.exists(path := f"/dev/neuron{number}"):
            os.mknod(path, stat.S_IFCHR | 0o666, os.makedev(1, 3))
            node.cleanups.callback(os.unlink, path)
    limiter = yaml.safe_load((ROOT / "charts/hami-plugin/values.yaml").read_text())["limiters"]["nvidia"]["image"]
    for image, name in ((IMAGE, f"{REPOSITORY}:{__version__}"), (LIMITER_IMAGE, limiter)):
        sh("ctr", "-n", "k8s.io", "images", "tag", "--force", image, name)
    labels = {"app.kubernetes.io/component": "hami-scheduler"}
    metadata = {"name": "hami-scheduler-device", "namespace": "kube-system", "labels": labels}
    data = {"device-config.yaml": yaml.safe_dump(device_config())}
    node.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
    Hami(node)


def traces(node):
    """Returns what the daemon has left in the cluster, apart from the handshakes that HAMi keeps asking for."""
    kinds = "all,serviceaccounts,clusterroles,clusterrolebindings,validatingadmissionpolicies"
    objects = [name for name in sh("kubectl", "get", kinds, "-A", "-o", "name").split() if "hami-plugin" in name]
    found = node.get()
    keys = [key for key, value in node.annotations().items() if not value.startswith(("Requesting", "Deleted"))]
    keys += [name for name, amount in found["status"]["allocatable"].items() if amount != "0"]
    keys += [*found["metadata"]["labels"], *(condition["type"] for condition in found["status"]["conditions"])]
    return objects + [key for key in keys if re.search("hami|neuron|gpu|accel", key, re.IGNORECASE)]


@peer("HAMI_SCHEDULER")
def test_the_install_page_leads_to_a_verified_node_and_back_to_a_clean_one(host):
    node = host
    prepare_the_cluster(node)
    node.cleanups.callback(sh, "helm", "uninstall", "hami-plugin", "-n", "kube-system", check=False)
    node.cleanups.callback(sh, "kubectl", "delete", "-f", ROOT / "daemonset.yaml", check=False)
    steps = commands("install/install.md")
    variables = steps.pop("Before you start").replace("gpu-node-1", node.name)
    del steps["Build the image and the command"]  # it needs a network, so scripts/test has done the same outside

    for heading, block in steps.items():
        shell = "bash", "-euxo", "pipefail", "-c", variables + block
        done = subprocess.run(shell, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        print(done.stdout)
        assert done.returncode == 0, heading
        if "hami verify" in block:
            assert f"{node.name} passed" in done.stdout and traces(node)
        if heading in ("Uninstall", "Remove the manifest"):
            assert traces(node) == [], heading
    assert {"Verify the node", "Upgrade", "Uninstall", "Remove the manifest"} < steps.keys()
