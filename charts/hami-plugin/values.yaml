# The values of the hami-plugin chart. docs/install/install.md walks through an install, and docs/install/gitops.md
# covers Argo CD, Flux, Kustomize and two releases in one cluster.

image:
  # No image is published. Build one as docs/install/install.md describes, and name it here with its registry.
  repository: localhost/hami-plugin
  # The default is the chart's appVersion. Put the tag in quotes, because YAML reads 1.10 as the number 1.1.
  tag: ""
  # A digest such as sha256:... takes precedence over the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Who assigns devices to pods: hami, volcano, none (the kubelet alone) or dra (Dynamic Resource Allocation).
scheduler: hami
# The vendors to serve, from amd, ascend, neuron and nvidia. An empty list serves every vendor that a node has.
vendors: []

# The DeviceClasses to create when the scheduler is dra: true for all, false for none, or a list of their names.
# `helm install` leaves out a class that another driver or release has created. Argo CD and Kustomize cannot see
# the cluster when they render the chart, so under them list only the classes that nothing else creates.
deviceClasses: true

# The existing ConfigMaps, in the release's namespace, from which the daemon reads its config. Each value is a name,
# a list of names, or [] to say that there is no such config. A new node offers no devices until it finds the config
# that is named here, because that config may hide devices or limit shares.
#
# With null, `helm install` finds the ConfigMaps of a HAMi release of any name. Argo CD and Kustomize cannot, and
# use the default names below.
configMaps:
  # ConfigMaps with a device-config.yaml, or the ConfigMap of NVIDIA's device plugin. Each vendor uses the first that
  # has settings for it. The default is hami-scheduler-device under hami, volcano-vgpu-device-config under volcano,
  # and both under dra.
  device: null
  # ConfigMaps with a config.json or node-config.yaml. The default is hami-device-plugin under hami and none,
  # volcano-vgpu-node-config under volcano, and both under dra. The default also includes hami-device-node-config,
  # and RELEASE-device-plugin when `device` names RELEASE-scheduler-device.
  node: null

# Sets any flag of the daemon through its environment variable, for example HAMI_PLUGIN_REGISTER_FORMAT: legacy.
# Commands that you run in the pod with `kubectl exec` use these settings too.
env: {}

# Set this to true to honour nvidia.com/priority, and to lend idle cores to a container that has its GPU to itself.
taskPriorities: false

# What the daemon may do about a faulty device: report it, also evict its pods, or also reset it.
# The choices are report, evict and reset. See docs/operate/repair.md.
repair: report
# How many nodes may be under repair at the same time. Releases in the same namespace share this limit.
repairLimit: 3

# Objects are named after the release. nameOverride changes that to RELEASE-NAME, and fullnameOverride replaces the
# name altogether. Changing either one later replaces the DaemonSet, so cordon its nodes first.
nameOverride: ""
fullnameOverride: ""
# Labels for every object and pod of the release. They are not added to selectors, so you can change them later.
commonLabels: {}

serviceAccount:
  # Set this to false, and set the name, to use an account that you have created. Use that account for nothing else,
  # because the admission policies confine it to the node of the pod that holds its token.
  create: true
  # The default is the name of the DaemonSet.
  name: ""
  annotations: {}
rbac:
  # Set this to false to grant the daemon's rights yourself. docs/install/install.md lists them.
  create: true

# The chart creates a read-only ClusterRole for `kubectl hami inspect`, `why` and `capacity`. See docs/operate/why.md.
viewer:
  # The users, groups and ServiceAccounts that get the role, written as the subjects of a ClusterRoleBinding.
  subjects: []
  # Set this to true to let them run `kubectl hami top` too. They can then send GET requests, through the API server,
  # to every pod in the release's namespace.
  top: false

# With maxSurge, the new daemon takes over a node before the old one stops, so pods can keep arriving during an upgrade.
# Change maxSurge to set how many nodes are upgraded at a time. With OnDelete, or with maxSurge: 0 and a maxUnavailable,
# the node is briefly without a daemon and device pods that arrive then fail. Running pods are never affected.
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxSurge: 10%
    maxUnavailable: 0

# The daemon runs on nodes that have these labels. Helm merges your labels with this one. Give a second release
# another value for it, such as "dra", so that no node can match both.
nodeSelector:
  hami-plugin.io/enabled: "true"
affinity: {}
tolerations:
  - operator: Exists
hostNetwork: false
# Without the host's PID namespace, npu-smi refuses vNPU commands and nvidia-smi shows no processes.
hostPID: true
priorityClassName: system-node-critical
runtimeClassName: ""
podAnnotations: {}
podLabels: {}
extraVolumes: []
extraVolumeMounts: []
# The kubelet's --root-dir on the host.
kubeletDir: /var/lib/kubelet
# The folder on the host in which the daemon keeps its state across restarts.
stateDir: /var/lib/hami-plugin
# The port of the metrics and the probes.
port: 9396
# The vendors' command-line tools run in the daemon's container, so their memory counts towards its limit.
resources:
  requests: {cpu: 50m, memory: 128Mi}
  limits: {memory: 1Gi}

# A limiter is a library from the HAMi project that holds a container to its share of a device. Each entry is a small
# DaemonSet that copies `files` from `image` to the nodes that match both its own nodeSelector and the one above.
limiters:
  nvidia:
    enabled: true
    image: docker.io/projecthami/hami:v2.10.0
    files: /k8s-vgpu/lib/nvidia/libvgpu.so*
    nodeSelector: {gpu: "on"}
  ascend:
    enabled: true
    image: docker.io/projecthami/ascend-device-plugin:v1.4.0
    files: /usr/local/hami-vnpu-core-assets/libvnpu.so
    nodeSelector: {hami-plugin.io/soft-slicing: "true"}
  # Without it, the memory of AMD shares is only booked. It works in images with glibc 2.34 or later.
  amd:
    enabled: false
    image: ghcr.io/project-hami/amd-device-plugin:0.0.1
    files: /opt/hami/lib/amd/libamvgpu.so
    nodeSelector: {hami-plugin.io/amd.present: "true"}

# The ValidatingAdmissionPolicies to install. See docs/install/admission.md.
admission:
  # Only schedulers and device plugins may write a pod's device assignment.
  assignments: true
  # Further users who may write it, such as system:serviceaccount:NAMESPACE:NAME.
  trustedUsers: []
  # Each daemon may change only its own Node, that node's pods and that node's ResourceSlices.
  confinement: true
  # kubectl prints a warning when a pod sets an environment variable that could widen its share.
  variables: true

# The HTTP port needs no credentials, and shows the names and the device use of every tenant's pods.
# This NetworkPolicy closes it to everyone except the peers that you list.
networkPolicy:
  enabled: false
  # List Prometheus here, and the addresses of the API servers if you use `kubectl hami top`.
  from: []

# A headless Service through which HAMi's own ServiceMonitor finds the daemons.
service:
  enabled: true
  # Add the labels that your ServiceMonitor selects, such as the labels of HAMi's release.
  labels: {}

# A PodMonitor that scrapes the daemons. It needs the Prometheus Operator's CRDs.
podMonitor:
  enabled: false
  interval: 30s
  # Add the labels that your Prometheus selects PodMonitors by.
  labels: {}

# A PrometheusRule with the rules in files/. It needs the Prometheus Operator's CRDs.
# The rules and the dashboard cover every daemon of the cluster, so switch them on in one release only.
prometheusRule:
  enabled: false
  alerts: true
  # The dashboard needs these to show device-hours.
  recordingRules: true
  # The default is the release's namespace.
  namespace: ""
  # Add the labels that your Prometheus selects rules by.
  labels: {}

# A ConfigMap with the Grafana dashboard. It has the label grafana_dashboard: "1", which Grafana's sidecar looks for.
dashboard:
  enabled: false
  # The default is the release's namespace.
  namespace: ""
  labels: {}
  annotations: {}

# Set this only with `helm template`, to render the pod that cleans one node. See "Uninstall" in docs/install/install.md.
cleanupNode: ""
