# One Neuron core. Ask for aws.amazon.com/neuron instead to get whole devices, never for both.
apiVersion: v1
kind: Pod
metadata:
  name: neuron-core
spec:
  containers:
    - name: main
      image: docker.io/library/debian:stable-slim
      command: [sh, -c, "env | grep NEURON; ls /dev/neuron*; sleep infinity"]
      resources:
        limits:
          aws.amazon.com/neuroncore: 1
