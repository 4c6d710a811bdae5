# Made by scripts/render-manifest. docs/install/install.md says how to use it, and why each privilege is needed.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "hami-plugin"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: hami-plugin
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "hami-plugin"
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # A device plugin needs these two after a move from DRA, to release the old claims and delete the slices.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # This rule allows nothing. The admission policies recognise the daemon by it if Kustomize renames or moves its account.
  - apiGroups: [hami-plugin.io]
    resources: [policies]
    resourceNames: ["hami-plugin.kube-system"]
    verbs: [obey]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "hami-plugin:viewer:kube-system"
rules:
  - apiGroups: [""]
    resources: [nodes, pods, resourcequotas, events]
    verbs: [get, list]
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceclaims, resourceclaimtemplates, resourceslices]
    verbs: [get, list]
  - apiGroups: [apps]
    resources: [daemonsets, deployments, replicasets, statefulsets]
    verbs: [get, list]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "hami-plugin"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: "hami-plugin"
subjects:
  - kind: ServiceAccount
    name: "hami-plugin"
    namespace: "kube-system"
---
# The ServiceMonitors of HAMi and its WebUI find this Service by its component label and its port name.
apiVersion: v1
kind: Service
metadata:
  name: "hami-plugin-monitor"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/component: hami-device-plugin
    app.kubernetes.io/name: hami-plugin-monitor
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: "hami-plugin"
  ports:
    - {name: monitorport, port: 9396}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "hami-plugin"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: hami-plugin
spec:
  minReadySeconds: 10
  updateStrategy:
    type: RollingUpdate
    # Pods that arrive while no plugin is registered fail for good. With maxSurge the new daemon starts before the old one stops.
    rollingUpdate:
      maxSurge: 10%
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: "hami-plugin"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hami-plugin
        hami-plugin.io/component: daemon
        hami.io/webhook: ignore
    spec:
      priorityClassName: system-node-critical
      hostNetwork: false
      enableServiceLinks: false
      nodeSelector:
        hami-plugin.io/enabled: "true"
      tolerations:
        - operator: Exists
      serviceAccountName: "hami-plugin"
      # Finishing a pod's admission and then handing over to the new daemon can take longer than the default 30 seconds.
      terminationGracePeriodSeconds: 60
      hostPID: true
      containers:
        - name: hami-plugin
          image: localhost/hami-plugin:0.3.0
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
# This DaemonSet is separate from the daemon's, so that other vendors' nodes never pull this image or wait for it.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "hami-plugin-ascend-limiter"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: hami-plugin-ascend-limiter
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: "hami-plugin-ascend-limiter"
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
# This DaemonSet is separate from the daemon's, so that other vendors' nodes never pull this image or wait for it.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "hami-plugin-nvidia-limiter"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: hami-plugin-nvidia-limiter
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: "hami-plugin-nvidia-limiter"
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
---
# The daemon gives a pod what these annotations say, so a tenant who could write them could exceed any quota.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "hami-plugin.kube-system.assignments"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # A write to the status can change annotations too, and those of a Binding are copied to the pod.
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/status, pods/binding, bindings]
  variables:
    - name: before
      expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"
    - name: after
      expression: object.metadata.?annotations.orValue({})
    - name: changed
      expression: >-
        (variables.after.filter(key, !(key in variables.before) || variables.before[key] != variables.after[key])
        + variables.before.filter(key, !(key in variables.after))).filter(key,
        key.matches(r'^(hami\.io/(vgpu-node|vgpu-time|bind-time|bind-phase|vgpu-mig-allocations|.+-devices-(allocated|to-allocate)))$')
        || key.matches(r'^(volcano\.sh/(vgpu-node|vgpu-time|bind-time|bind-phase|vgpu-ids-new|devices-to-allocate))$')
        || key.matches(r'^(huawei\.com/(?i:ascend).*|predicate-time)$')
        || key.matches(r'^(aws\.amazon\.com/predicate-node|AWS_NEURON_IDS|NEURON_(ALLOC_TIME|RESOURCE_TYPE|ALLOCATED))$'))
    - name: relabelled
      expression: >-
        object.metadata.?labels[?'hami.io/vgpu-node'].orValue('') !=
        (oldObject == null ? '' : oldObject.metadata.?labels[?'hami.io/vgpu-node'].orValue(''))
    # Asked for the whole cluster, because a tenant may have every right within one namespace.
    - name: isScheduler
      expression: authorizer.group('').resource('pods').subresource('binding').check('create').allowed()
    # Other releases of this chart and other vendors' plugins also record their progress on a pod that is bound.
    - name: isDevicePlugin
      expression: >-
        oldObject != null && has(oldObject.spec.nodeName) &&
        authorizer.group('').resource('nodes').name(oldObject.spec.nodeName).check('patch').allowed()
  validations:
    - expression: size(variables.changed) == 0 && !variables.relabelled || variables.isScheduler || variables.isDevicePlugin
      reason: Forbidden
      messageExpression: >-
        'only the scheduler may set, change or remove ' +
        (size(variables.changed) > 0 ? 'the annotation ' + string(variables.changed[0]) : 'the label hami.io/vgpu-node') +
        '. If this manifest was copied from a running pod, delete the assignment from it'
---
# RBAC cannot limit a DaemonSet to its own node. A pod's token names the node, so a policy can.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "hami-plugin.kube-system.confinement"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE, DELETE]
        resources: [nodes, nodes/status, pods, pods/status]
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices]
  matchConditions:
    - name: is-the-daemon
      expression: >-
        request.userInfo.username == 'system:serviceaccount:kube-system:hami-plugin' ||
        (request.userInfo.username.matches(r'^system:serviceaccount:[^:]+:.*hami-plugin') &&
        authorizer.group('hami-plugin.io').resource('policies').name('hami-plugin.kube-system').check('obey').allowed() &&
        !authorizer.group('hami-plugin.io').resource('policies').name('never-granted').check('obey').allowed())
  variables:
    - name: ownNode
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    # A Node's name and a nodeName that is set never change, so the stored object decides where there is one.
    - name: target
      expression: "oldObject == null ? object : oldObject"
    - name: targetNode
      expression: >-
        request.resource.resource == 'nodes' ? variables.target.metadata.name : variables.target.spec.?nodeName.orValue('')
  validations:
    - expression: variables.ownNode != ''
      reason: Forbidden
      message: this token names no node; hami-plugin's ServiceAccount may write only with the token of one of its pods
    - expression: variables.targetNode == variables.ownNode
      reason: Forbidden
      messageExpression: >-
        'hami-plugin on ' + variables.ownNode + " may change only that Node, its pods and its ResourceSlices"
    - expression: request.resource.resource != 'pods' || request.operation != 'UPDATE' || object.spec == oldObject.spec
      reason: Forbidden
      message: hami-plugin may not change a pod's spec
---
# This policy only warns. The daemon overrules such a variable or refuses the pod later, when its author may not be watching.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "hami-plugin.kube-system.variables"
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
      - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [deployments, statefulsets, daemonsets]}
      - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [jobs, cronjobs]}
  variables:
    - name: pod
      expression: >-
        request.resource.resource == 'pods' ? dyn(object).spec :
        request.resource.resource == 'cronjobs' ? dyn(object).spec.jobTemplate.spec.template.spec : dyn(object).spec.template.spec
    # A privileged container has every device whatever its variables say.
    - name: containers
      expression: >-
        (variables.pod.containers + variables.pod.?initContainers.orValue([]) + variables.pod.?ephemeralContainers.orValue([]))
        .filter(container, has(container.env) && !container.?securityContext.?privileged.orValue(false))
    # The variables that carry a share, each with the values that cannot widen it.
    - name: harmless
      expression: >-
        {'NVIDIA_VISIBLE_DEVICES': ['', 'none', 'void'], 'ASCEND_VISIBLE_DEVICES': ['', 'void'],
        'ASCEND_RUNTIME_OPTIONS': ['', 'NODRV'], 'RECORD_KERNEL_INTERVAL': ['1']}
    # HAMi's webhook writes the configured GPU_CORE_UTILIZATION_POLICY into pods, so only a template shows the user's own.
    - name: found
      expression: >-
        variables.containers.map(container, container.env.filter(variable,
        variable.name in variables.harmless
        ? has(variable.valueFrom) || !(variable.?value.orValue('') in variables.harmless[variable.name])
        : variable.name == 'GPU_CORE_UTILIZATION_POLICY'
        ? request.resource.resource != 'pods' && variable.?value.orValue('').lowerAscii() == 'disable'
        : variable.name == 'NEURON_RT_VISIBLE_CORES'
        ? container.?resources.?limits[?'aws.amazon.com/neuroncore'].hasValue()
        : variable.name.matches('^(CUDA_DEVICE_(MEMORY|SM)_LIMIT(_[0-9]+)?|CUDA_DEVICE_MEMORY_SHARED_CACHE)$')
        || variable.name in ['CUDA_REDIRECT', 'CUDA_DISABLE_CONTROL', 'ASCEND_VNPU_SPECS', 'AMD_VISIBLE_DEVICES']
        || variable.name.matches('^(HSA_CU_MASK(_SKIP_INIT)?|HIP_DEVICE_MEMORY_(LIMIT(_[0-9]+)?|SHARED_CACHE))$')
        || variable.name.matches('^NPU_(MEM_QUOTA|PRIORITY|(GLOBAL|LOCAL)_SHM_PATH|TOKEN_SCALE|AVG_ALPHA|FIXED_SHARE_RATIO)$')
        ).map(variable, string(variable.name)).join(', ')).filter(names, names != '')
  validations:
    - expression: size(variables.found) == 0
      messageExpression: >-
        'remove ' + variables.found.join(', ') + ' from env, and ask for devices under resources. ' +
        'Such a variable sets a device share, so hami-plugin may overrule it or refuse the pod'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "hami-plugin.kube-system.assignments"
spec:
  policyName: hami-plugin.kube-system.assignments
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "hami-plugin.kube-system.confinement"
spec:
  policyName: hami-plugin.kube-system.confinement
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "hami-plugin.kube-system.variables"
spec:
  policyName: hami-plugin.kube-system.variables
  validationActions: [Warn]
