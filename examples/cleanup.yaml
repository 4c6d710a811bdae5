# Removes what the daemon wrote on one Node, after the daemon has left it. Replace NODE with the node's name.
apiVersion: v1
kind: Pod
metadata:
  name: hami-plugin-cleanup
  namespace: kube-system
  labels:
    hami.io/webhook: ignore
spec:
  nodeName: NODE
  restartPolicy: Never
  serviceAccountName: hami-plugin
  tolerations:
    - operator: Exists
  containers:
    - name: cleanup
      image: localhost/hami-plugin:0.3.0
      args: [cleanup, --node-name=NODE, --host-root=/host]
      securityContext:
        privileged: true
      volumeMounts:
        - {name: host, mountPath: /host}
        - {name: kubelet, mountPath: /var/lib/kubelet}
        - {name: state, mountPath: /var/lib/hami-plugin}
  volumes:
    - {name: host, hostPath: {path: /}}
    - {name: kubelet, hostPath: {path: /var/lib/kubelet}}
    - {name: state, hostPath: {path: /var/lib/hami-plugin}}
