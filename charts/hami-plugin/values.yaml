image:
  # No image is published. Build one as docs/install/install.md says, and name it here with its registry.
  repository: localhost/hami-plugin
  tag: ""  # in quotes; without one, the chart's appVersion
  digest: ""  # sha256:..., which beats the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []

scheduler: hami  # hami, volcano, none or dra
vendors: []  # all that are found

# Under dra. A class that another release or driver has made is left alone, unless the chart is only rendered.
deviceClasses: true

# Existing ConfigMaps in the release's namespace: one name, a list, or [] for none.
# With null, `helm install` finds HAMi's under any release name, and stops if they are in another namespace.
# Under hami a new node offers nothing while those named here are missing, so say [] where there is none.
configMaps:
  # Those with a device-config.yaml; for each vendor the first that has its block is used.
  # Failing that: hami-scheduler-device under hami, volcano-vgpu-device-config under volcano, both under dra.
  device: null
  # Those with a config.json or node-config.yaml.
  # Failing that: hami-device-plugin (volcano-vgpu-node-config under volcano, both under dra) and hami-device-node-config,
  # and RELEASE-device-plugin where `device` has RELEASE-scheduler-device.
  node: null

# Any flag, as its variable: HAMI_PLUGIN_REGISTER_FORMAT: legacy. Commands run by `kubectl exec` see them too.
env: {}

nodeSelector:
  hami-plugin.io/enabled: "true"
affinity: {}
tolerations:
  - operator: Exists
hostNetwork: false
hostPID: true  # without it npu-smi refuses vNPU commands, and nvidia-smi shows no processes
priorityClassName: system-node-critical
runtimeClassName: ""
podAnnotations: {}
podLabels: {}
extraVolumes: []
extraVolumeMounts: []
kubeletDir: /var/lib/kubelet  # the kubelet's --root-dir
stateDir: /var/lib/hami-plugin
port: 9396
resources:
  requests: {cpu: 50m, memory: 128Mi}
  limits: {memory: 1Gi}  # the vendor CLIs count too

# Each copies a limiter out of upstream's image, on nodes that match nodeSelector and its own as well.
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

# Set by `helm template` only, to render the pod that cleans this node. See docs/install/install.md.
cleanupNode: ""

# Honour nvidia.com/priority, and lend idle cores to a container that runs alone.
taskPriorities: false

# What the daemon may do about a faulty device: report, evict or reset. See docs/operate/repair.md.
repair: report
repairLimit: 3  # nodes under repair at once

# ValidatingAdmissionPolicies. See docs/install/admission.md.
admission:
  assignments: true  # only schedulers and device plugins may write a pod's device assignment
  trustedUsers: []  # further users who may, such as system:serviceaccount:NAMESPACE:NAME
  confinement: true  # each daemon may change only its own Node, that node's pods and its ResourceSlices
  variables: true  # kubectl warns when a pod sets a variable that carries a share

# Closes the HTTP port, which shows the names and use of every tenant's pods, to all but these NetworkPolicy peers.
networkPolicy:
  enabled: false
  from: []  # Prometheus, and the API server's addresses for `kubectl hami top`

service:
  enabled: true
  labels: {}  # those that an existing ServiceMonitor selects, such as HAMi's release labels

podMonitor:
  enabled: false
  interval: 30s
  labels: {}
