# A quarter of a 910B3 under HAMi. Add runtimeClassName: ascend unless that is the node's default runtime.
apiVersion: v1
kind: Pod
metadata:
  name: ascend-slice
spec:
  containers:
    - name: main
      image: docker.io/library/debian:stable-slim
      command: [sh, -c, "env | grep ASCEND; sleep infinity"]
      resources:
        limits:
          huawei.com/Ascend910B3: 1
          huawei.com/Ascend910B3-memory: 16384
