# Four whole GPUs that are well linked.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gpu-quad
spec:
  spec:
    devices:
      requests:
        - name: devices
          exactly:
            deviceClassName: hami-core-gpu.project-hami.io
            count: 4
      constraints:
        - matchAttribute: hami-core-gpu.project-hami.io/linkGroup4
---
apiVersion: v1
kind: Pod
metadata:
  name: gpu-quad
spec:
  resourceClaims:
    - {name: devices, resourceClaimTemplateName: gpu-quad}
  containers:
    - name: main
      image: docker.io/library/debian:stable-slim
      command: [sh, -c, "env | grep -e HAMI -e CUDA; sleep infinity"]
      resources:
        claims: [{name: devices}]
