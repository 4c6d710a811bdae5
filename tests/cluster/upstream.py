"""Upstream's Go plugins, run without hardware on NVIDIA's mock driver library."""

import os
from pathlib import Path

import yaml

from tests.cluster.node import sh
from tests.cluster.schedulers import device_config


def mock_driver():
    folder = Path(os.environ["MOCK_NVML"])
    return {"LD_LIBRARY_PATH": str(folder), "MOCK_NVML_CONFIG": str(folder / "configs/mock-nvml-config-a100.yaml")}


def start_hami_plugin(node):
    per_node = Path("/config/config.json")  # a fixed path upstream; its chart always mounts one
    if not per_node.parent.exists():
        per_node.parent.mkdir()
        node.cleanups.callback(per_node.parent.rmdir)
    sh("mount", "-t", "tmpfs", "tmpfs", per_node.parent)
    node.cleanups.callback(sh, "umount", per_node.parent)
    per_node.write_text('{"nodeconfig": []}')
    for name, text in (("libvgpu.so", "upstream's copy"), ("ld.so.preload", "/usr/local/vgpu/libvgpu.so\n")):
        Path("/usr/local/vgpu", name).write_text(text)
    config = node.write("upstream.yaml", yaml.safe_dump(device_config()))
    env = mock_driver() | {"HOOK_PATH": "/usr/local", "ENABLE_TOPOLOGY_SCORE": "true"}
    return node.spawn(
        "upstream",
        os.environ["HAMI_NVIDIA_PLUGIN"],
        f"--config-file={config}",
        "--device-discovery-strategy=nvml",
        env=env,
    )


def start_nvidia_plugin(node):
    sharing = {"timeSlicing": {"resources": [{"name": "nvidia.com/gpu", "replicas": 10}]}}
    config = node.write("nvidia.yaml", {"version": "v1", "sharing": sharing})
    return node.spawn(
        "nvidia",
        os.environ["NVIDIA_PLUGIN"],
        f"--config-file={config}",
        "--device-discovery-strategy=nvml",
        env=mock_driver(),
    )
