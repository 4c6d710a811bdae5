"""The daemon's real image on the node, with simulated CLIs on the host."""

import json
import os
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.cluster.node import HOST_PROGRAMS, sh

ROOT = Path(__file__).parents[2]
IMAGE, LIMITER_IMAGE = "localhost/hami-plugin:test", "localhost/limiter:test"
SYSTEM = ("kubectl", "-n", "kube-system")


def equip(node):
    """Simulated CLIs on the host. They are scripts for this checkout's Python, which the image does not have."""
    if not os.environ.get("TEST_IMAGE"):
        (pytest.fail if os.environ.get("REQUIRE_CLUSTER") else pytest.skip)("needs buildah and mmdebstrap")
    if IMAGE not in sh("ctr", "-n", "k8s.io", "images", "ls", "-q"):
        sh("ctr", "-n", "k8s.io", "images", "import", os.environ["TEST_IMAGE"])
        import_image(node, LIMITER_IMAGE, {"k8s-vgpu/lib/nvidia/libvgpu.so.v2": "from the image"})
    node.install_clis("910b3+t4")
    for runtime in ("nvidia-container-runtime", "ascend-docker-runtime"):
        (HOST_PROGRAMS / runtime).touch()
    for number in range(8):
        os.mknod(f"/dev/davinci{number}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        node.cleanups.callback(os.unlink, f"/dev/davinci{number}")
    return node


def add_hamis_device_config(node):
    """Makes the ConfigMap that a new node waits for under HAMi, with no setting in it."""
    metadata = {"name": "hami-scheduler-device", "namespace": "kube-system"}
    node.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"device-config.yaml": "{}"}})


def import_image(node, name, files, env=()):
    """Busybox with more files. Each is given as text, which becomes a program, or as the path of one to copy."""
    folder = shutil.copytree(
        node.cluster_dir / "image", tempfile.mkdtemp(dir=node.folder), symlinks=True, dirs_exist_ok=True
    )
    folder = Path(folder)
    for path, content in files.items():
        (file := folder / "root" / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.read_bytes() if isinstance(content, Path) else content.encode())
        file.chmod(0o755)
    sh("tar", "-C", folder / "root", "-cf", folder / "layer.tar", ".")
    config = json.loads((folder / "config.json").read_text())
    config["rootfs"]["diff_ids"] = ["sha256:" + sh("sha256sum", folder / "layer.tar").split()[0]]
    config["config"]["Env"] += env
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "manifest.json").write_text(
        json.dumps([{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}])
    )
    sh("tar", "-C", folder, "-cf", folder / "image.tar", "manifest.json", "config.json", "layer.tar")
    sh("ctr", "-n", "k8s.io", "images", "import", folder / "image.tar")
    return name


def helm(verb, namespace, *values, more=(), chart=ROOT / "charts/hami-plugin"):
    values = ("image.repository=localhost/hami-plugin", "image.tag=test", "hostNetwork=true", *values)
    command = ("helm", verb, "ours", chart, "-n", namespace, *more)
    done = subprocess.run([*command, *(f"--set={each}" for each in values)], capture_output=True, text=True)
    return done.stdout + done.stderr
