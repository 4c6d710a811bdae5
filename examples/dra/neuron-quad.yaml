# Four consecutive Neuron devices. Without the constraint they could lie apart, and would be refused.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: neuron-quad
spec:
  spec:
    devices:
      requests:
        - name: devices
          exactly:
            deviceClassName: neuron.aws.com
            count: 4
      constraints:
        - matchAttribute: neuron.aws.com/linkGroup4
---
apiVersion: v1
kind: Pod
metadata:
  name: neuron-quad
spec:
  resourceClaims:
    - {name: devices, resourceClaimTemplateName: neuron-quad}
  containers:
    - name: main
      image: docker.io/library/debian:stable-slim
      command: [sh, -c, "env | grep -e HAMI -e NEURON; sleep infinity"]
      resources:
        claims: [{name: devices}]
