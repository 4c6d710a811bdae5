"""The device plugin on a runtime that reads CDI."""

from tests.support.pods import B3, CORE, GPU, ascend_pod, cards, chips, gpu_pod, neuron_pod, with_container


def test_our_variables_beat_the_pods_env_and_env_from(node):
    machine = node.simulate("mixed")
    (machine.root / "etc/containerd/config.toml").write_text('[plugins."io.containerd.grpc.v1.cri"]\nenable_cdi = true')
    node.start()
    for resource, amount in ((GPU, 80), (B3, 32), (CORE, 12)):
        node.wait_allocatable(resource, amount)
    card = cards(machine)[0]
    copied = {"NVIDIA_VISIBLE_DEVICES": "all", "CUDA_DEVICE_MEMORY_LIMIT_0": "40g"}
    node.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "copied"}, "data": copied})
    for name, fields in (("env", {"env": copied}), ("env-from", {"envFrom": [{"configMapRef": {"name": "copied"}}]})):
        seen = node.run(with_container(gpu_pod(name, (card, 3000, 30)), **fields))
        assert [seen.env[variable] for variable in copied] == [card, "3000m"]
    for made, name, granted in (
        (ascend_pod("npu", chips(machine)[2]), "ASCEND_VISIBLE_DEVICES", "2"),
        (neuron_pod("neuron", CORE, 1, {0: 2}), "NEURON_RT_VISIBLE_CORES", "1"),
    ):
        assert node.run(with_container(made, env={name: "0-7"})).env[name] == granted
