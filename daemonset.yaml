# Made by scripts/render-manifest. docs/install.md says how to use it, and why each privilege is needed.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hami-plugin
  namespace: kube-system
  labels:
    app.kubernetes.io/name: hami-plugin
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hami-plugin
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: hami-plugin
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: hami-plugin
subjects:
  - kind: ServiceAccount
    name: hami-plugin
    namespace: kube-system
---
# With the label and the port name by which HAMi's and its WebUI's ServiceMonitors find upstream's monitor.
apiVersion: v1
kind: Service
metadata:
  name: hami-plugin-monitor
  namespace: kube-system
  labels:
    app.kubernetes.io/name: hami-plugin-monitor
    app.kubernetes.io/component: hami-device-plugin
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: hami-plugin
  ports:
    - {name: monitorport, port: 9396}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hami-plugin
  namespace: kube-system
  labels:
    app.kubernetes.io/name: hami-plugin
spec:
  # Pods bound while no plugin is registered fail for good, so the new daemon starts before the old one stops.
  minReadySeconds: 10
  updateStrategy:
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: hami-plugin
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hami-plugin
        hami.io/webhook: ignore
        hami-plugin.io/component: daemon
    spec:
      priorityClassName: system-node-critical
      hostNetwork: false
      enableServiceLinks: false
      nodeSelector:
        hami-plugin.io/enabled: "true"
      tolerations:
        - operator: Exists
      serviceAccountName: hami-plugin
      # A pod's two calls and a handover can together outlast the default.
      terminationGracePeriodSeconds: 60
      hostPID: true
      containers:
        - name: hami-plugin
          image: localhost/hami-plugin:0.2.0
          imagePullPolicy: IfNotPresent
          # Variables rather than flags, so that `kubectl exec ... hami-plugin doctor` sees the same settings.
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: HAMI_PLUGIN_CONFIG_FILE
              value: "/etc/hami-plugin/hami-scheduler-device"
            - name: HAMI_PLUGIN_HOST_ROOT
              value: "/host"
            - name: HAMI_PLUGIN_LIMITER_SOURCE
              value: "/var/lib/hami-plugin/limiters"
            - name: HAMI_PLUGIN_LISTEN
              value: ":9396"
            - name: HAMI_PLUGIN_NODE_CONFIG_FILE
              value: "/etc/hami-plugin/hami-device-plugin,/etc/hami-plugin/hami-device-node-config"
            - name: HAMI_PLUGIN_SCHEDULER
              value: "hami"
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 50m
              memory: 128Mi
          volumeMounts:
            - {name: host, mountPath: /host, mountPropagation: HostToContainer}
            - {name: kubelet, mountPath: /var/lib/kubelet, mountPropagation: HostToContainer}
            - {name: state, mountPath: /var/lib/hami-plugin}
            - {name: tmp, mountPath: /tmp}
            - {name: config-0, mountPath: /etc/hami-plugin/hami-scheduler-device, readOnly: true}
            - {name: config-1, mountPath: /etc/hami-plugin/hami-device-plugin, readOnly: true}
            - {name: config-2, mountPath: /etc/hami-plugin/hami-device-node-config, readOnly: true}
          ports:
            - {name: metrics, containerPort: 9396}
          readinessProbe:
            httpGet: {path: /readyz, port: 9396}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: 9396}
            periodSeconds: 20
            timeoutSeconds: 5
            failureThreshold: 3
      volumes:
        - {name: host, hostPath: {path: /, type: Directory}}
        - {name: kubelet, hostPath: {path: /var/lib/kubelet, type: Directory}}
        - {name: state, hostPath: {path: /var/lib/hami-plugin, type: DirectoryOrCreate}}
        - {name: tmp, emptyDir: {}}
        - {name: config-0, configMap: {name: hami-scheduler-device, optional: true}}
        - {name: config-1, configMap: {name: hami-device-plugin, optional: true}}
        - {name: config-2, configMap: {name: hami-device-node-config, optional: true}}
---
# Apart from the daemon, so that other vendors' nodes never pull this image or wait for it.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hami-plugin-ascend-limiter
  namespace: kube-system
  labels:
    app.kubernetes.io/name: hami-plugin-ascend-limiter
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: hami-plugin-ascend-limiter
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hami-plugin-ascend-limiter
        hami.io/webhook: ignore
    spec:
      priorityClassName: system-node-critical
      hostNetwork: false
      enableServiceLinks: false
      nodeSelector:
        hami-plugin.io/enabled: "true"
        hami-plugin.io/soft-slicing: "true"
      tolerations:
        - operator: Exists
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      containers:
        - name: copy
          image: docker.io/projecthami/ascend-device-plugin:v1.4.0
          command:
            - sh
            - -ec
            - |
              for file in /usr/local/hami-vnpu-core-assets/libvnpu.so; do
                cp "$file" /limiters/.ascend
                mv /limiters/.ascend "/limiters/${file##*/}"
              done
              while :; do sleep 86400; done
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          securityContext:
            runAsUser: 0
            seLinuxOptions: {type: spc_t}  # a host path is never relabelled
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 1m, memory: 8Mi}
            limits: {memory: 64Mi}
          volumeMounts:
            - {name: limiters, mountPath: /limiters}
      volumes:
        - {name: limiters, hostPath: {path: /var/lib/hami-plugin/limiters, type: DirectoryOrCreate}}
---
# Apart from the daemon, so that other vendors' nodes never pull this image or wait for it.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hami-plugin-nvidia-limiter
  namespace: kube-system
  labels:
    app.kubernetes.io/name: hami-plugin-nvidia-limiter
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: hami-plugin-nvidia-limiter
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hami-plugin-nvidia-limiter
        hami.io/webhook: ignore
    spec:
      priorityClassName: system-node-critical
      hostNetwork: false
      enableServiceLinks: false
      nodeSelector:
        gpu: "on"
        hami-plugin.io/enabled: "true"
      tolerations:
        - operator: Exists
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      containers:
        - name: copy
          image: docker.io/projecthami/hami:v2.10.0
          command:
            - sh
            - -ec
            - |
              for file in /k8s-vgpu/lib/nvidia/libvgpu.so*; do
                cp "$file" /limiters/.nvidia
                mv /limiters/.nvidia "/limiters/${file##*/}"
              done
              while :; do sleep 86400; done
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          securityContext:
            runAsUser: 0
            seLinuxOptions: {type: spc_t}  # a host path is never relabelled
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 1m, memory: 8Mi}
            limits: {memory: 64Mi}
          volumeMounts:
            - {name: limiters, mountPath: /limiters}
      volumes:
        - {name: limiters, hostPath: {path: /var/lib/hami-plugin/limiters, type: DirectoryOrCreate}}
