"""The files that NVIDIA's GPU Operator and container toolkit leave on a host, put on a simulated machine."""

HOME = "/usr/local/nvidia/toolkit"
DROP_IN = "/etc/containerd/conf.d/99-nvidia.toml"
SPEC = "/var/run/cdi/management.nvidia.com-gpu.yaml"
READY = "/run/nvidia/validations/toolkit-ready"


def containerd(default="runc", cdi=None, program=None):
    text = f'version = 2\n[plugins."io.containerd.grpc.v1.cri"]\n{"" if cdi is None else f"enable_cdi = {cdi}"}\n'
    text += f'[plugins."io.containerd.grpc.v1.cri".containerd]\ndefault_runtime_name = "{default}"\n'
    if program:
        text += f'[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia.options]\nBinaryName = "{program}"\n'
    return text


def operator(mode="cdi", default="runc", home=HOME, kind="management.nvidia.com/gpu"):
    """By default as from 25.10, on a containerd 1.7 whose own config has CDI off."""
    return {
        "/etc/containerd/config.toml": 'imports = ["/etc/containerd/conf.d/*.toml"]\n' + containerd(cdi="false"),
        DROP_IN: containerd(default, "true" if mode == "cdi" else None, f"{home}/nvidia-container-runtime"),
        f"{home}/nvidia-ctk": "",
        f"{home}/nvidia-container-runtime": "",
        f"{home}/.config/nvidia-container-runtime/config.toml": (
            f'[nvidia-container-runtime]\nmode = "{mode}"\n'
            f'[nvidia-container-runtime.modes.cdi]\ndefault-kind = "{kind}"'
        ),
        SPEC: f"kind: management.nvidia.com/gpu\ncontainerEdits:\n  hooks:\n  - path: {home}/nvidia-cdi-hook\n",
        READY: "",
    }


def lay_out(machine, files):
    """Replaces the simulator's own toolkit and runtime config. A file whose text is None is removed."""
    for path, text in ({"/etc/containerd/conf.d/nvidia.toml": None, "/usr/bin/nvidia-ctk": None} | files).items():
        file = machine.root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.unlink(missing_ok=True) if text is None else file.write_text(text)
