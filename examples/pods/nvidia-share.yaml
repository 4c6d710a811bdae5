# 3000 MiB and 30% of a GPU under HAMi.
apiVersion: v1
kind: Pod
metadata:
  name: nvidia-share
spec:
  containers:
    - name: main
      image: docker.io/library/debian:stable-slim
      command: [sh, -c, "env | grep -e NVIDIA -e CUDA; sleep infinity"]
      resources:
        limits:
          nvidia.com/gpu: 1
          nvidia.com/gpumem: 3000
          nvidia.com/gpucores: 30
