# 3000 MiB of a GPU, with no limit on its cores. Leave `cores` out and the claim takes all of them.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gpu-share
spec:
  spec:
    devices:
      requests:
        - name: devices
          exactly:
            deviceClassName: hami-core-gpu.project-hami.io
            capacity:
              requests: {memory: 3000Mi, cores: "0"}
---
apiVersion: v1
kind: Pod
metadata:
  name: gpu-share
spec:
  resourceClaims:
    - {name: devices, resourceClaimTemplateName: gpu-share}
  containers:
    - name: main
      image: docker.io/library/debian:stable-slim
      command: [sh, -c, "env | grep -e HAMI -e CUDA; sleep infinity"]
      resources:
        claims: [{name: devices}]
