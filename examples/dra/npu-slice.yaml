# The smallest Ascend slice that holds 10 GiB. On a node with soft slicing, add `cores` as for a GPU.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: npu-slice
spec:
  spec:
    devices:
      requests:
        - name: devices
          exactly:
            deviceClassName: ascend.project-hami.io
            capacity:
              requests: {memory: 10Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: npu-slice
spec:
  resourceClaims:
    - {name: devices, resourceClaimTemplateName: npu-slice}
  containers:
    - name: main
      image: docker.io/library/debian:stable-slim
      command: [sh, -c, "env | grep -e HAMI -e ASCEND; sleep infinity"]
      resources:
        claims: [{name: devices}]
