# 10000 MiB and 30% of a 910B3 under HAMi, on a node in soft-slicing mode.
apiVersion: v1
kind: Pod
metadata:
  name: ascend-soft-slice
  annotations:
    huawei.com/vnpu-mode: hami-core
spec:
  containers:
    - name: main
      image: docker.io/library/debian:stable-slim
      command: [sh, -c, "env | grep NPU_; sleep infinity"]
      resources:
        limits:
          huawei.com/Ascend910B3: 1
          huawei.com/Ascend910B3-memory: 10000
          huawei.com/Ascend910B3-core: 30
