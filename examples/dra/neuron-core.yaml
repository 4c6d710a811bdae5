# One Neuron core.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: neuron-core
spec:
  spec:
    devices:
      requests:
        - name: devices
          exactly:
            deviceClassName: neuron.aws.com
            capacity:
              requests: {cores: "1"}
---
apiVersion: v1
kind: Pod
metadata:
  name: neuron-core
spec:
  resourceClaims:
    - {name: devices, resourceClaimTemplateName: neuron-core}
  containers:
    - name: main
      image: docker.io/library/debian:stable-slim
      command: [sh, -c, "env | grep -e HAMI -e NEURON; sleep infinity"]
      resources:
        claims: [{name: devices}]
