# 3000 MiB and 30% of a GPU under Volcano's deviceshare, with gpuMemoryFactor 1.
apiVersion: v1
kind: Pod
metadata:
  name: nvidia-volcano
spec:
  schedulerName: volcano
  containers:
    - name: main
      image: docker.io/library/debian:stable-slim
      command: [sh, -c, "env | grep -e NVIDIA -e CUDA; sleep infinity"]
      resources:
        limits:
          volcano.sh/vgpu-number: 1
          volcano.sh/vgpu-memory: 3000
          volcano.sh/vgpu-cores: 30
