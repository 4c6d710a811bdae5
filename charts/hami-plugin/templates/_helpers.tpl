{{- define "hami-plugin.metadata" -}}
name: {{ .name }}
namespace: {{ .root.Release.Namespace }}
labels:
  app.kubernetes.io/name: {{ .name }}
{{- end }}

{{/* The part of a DaemonSet's spec that the daemon and the limiters share, down to the pod's placement. */}}
{{- define "hami-plugin.placement" -}}
selector:
  matchLabels:
    app.kubernetes.io/name: {{ .name }}
template:
  metadata:
    labels:
      app.kubernetes.io/name: {{ .name }}
      hami.io/webhook: ignore
      {{- with .component }}
      hami-plugin.io/component: {{ . }}
      {{- end }}
      {{- with .root.Values.podLabels }}{{ toYaml . | nindent 6 }}{{ end }}
    {{- with .root.Values.podAnnotations }}
    annotations:
      {{- toYaml . | nindent 6 }}
    {{- end }}
  spec:
    priorityClassName: {{ hasKey .root.Values "priorityClassName" | ternary .root.Values.priorityClassName "system-node-critical" }}
    hostNetwork: {{ .root.Values.hostNetwork }}
    enableServiceLinks: false
    nodeSelector:
      {{- merge (dict) .nodeSelector .root.Values.nodeSelector | toYaml | nindent 6 }}
    tolerations:
      {{- toYaml .root.Values.tolerations | nindent 6 }}
    {{- with .root.Values.affinity }}
    affinity:
      {{- toYaml . | nindent 6 }}
    {{- end }}
    {{- with .root.Values.imagePullSecrets }}
    imagePullSecrets:
      {{- toYaml . | nindent 6 }}
    {{- end }}
{{- end }}

{{/*
The ConfigMaps to mount, as JSON with the lists `device` and `node`.
`lookup` finds nothing without a cluster, as under `helm template`; a new node then waits while a mount is empty.
Under DRA they are HAMi's and Volcano's, so that a node which moves there from either keeps its filters.
*/}}
{{- define "hami-plugin.configMaps" -}}
{{- $scheduler := .Values.scheduler }}
{{- $device := get (dict "hami" (list "hami-scheduler-device") "volcano" (list "volcano-vgpu-device-config") "none" (list) "dra" (list "hami-scheduler-device" "volcano-vgpu-device-config")) $scheduler }}
{{- $maps := dict "device" $device "node" (list (ternary "volcano-vgpu-node-config" "hami-device-plugin" (eq $scheduler "volcano"))) }}
{{- $existing := list }}
{{- $followsHami := has $scheduler (list "hami" "dra") }}
{{- if and $followsHami (or (kindIs "invalid" .Values.configMaps.device) (kindIs "invalid" .Values.configMaps.node)) }}
{{- $existing = (lookup "v1" "ConfigMap" (ternary "" .Release.Namespace (eq $scheduler "hami")) "").items | default list }}
{{- end }}
{{- range $kind, $sign := dict "device" (list "-scheduler-device" "device-config.yaml") "node" (list "-device-plugin" "config.json") }}
{{- $given := get $.Values.configMaps $kind }}
{{- if or (kindIs "slice" $given) $given }}
{{- $_ := set $maps $kind (kindIs "slice" $given | ternary $given (list $given) | compact) }}
{{- else }}
{{- $here := list }}
{{- $elsewhere := list }}
{{- range $existing }}
{{- $isHamis := contains "hami" (printf "%s %v" .metadata.name .metadata.labels) }}
{{- if and $isHamis (hasSuffix (first $sign) .metadata.name) (hasKey (.data | default dict) (last $sign)) }}
{{- if eq .metadata.namespace $.Release.Namespace }}{{ $here = append $here .metadata.name }}
{{- else }}{{ $elsewhere = append $elsewhere .metadata }}{{ end }}
{{- end }}
{{- end }}
{{- if gt (len $here) 1 }}
{{- fail (printf "several ConfigMaps could be HAMi's (%s); choose one with --set configMaps.%s=NAME" (join ", " $here) $kind) }}
{{- else if $here }}
{{- $_ := set $maps $kind $here }}
{{- else if $elsewhere }}
{{- $one := first $elsewhere }}
{{- fail (printf "HAMi's ConfigMap %s is in the namespace %s, and a pod cannot mount it from another; install with -n %s" $one.name $one.namespace $one.namespace) }}
{{- end }}
{{- if eq $kind "node" }}
{{- $names := $maps.node }}
{{- range $maps.device }}
{{- if and $followsHami (hasSuffix "-scheduler-device" .) }}
{{- $names = append $names (printf "%s-device-plugin" (trimSuffix "-scheduler-device" .)) }}
{{- end }}
{{- end }}
{{- if eq $scheduler "dra" }}{{ $names = append $names "volcano-vgpu-node-config" }}{{ end }}
{{- $_ := set $maps $kind (append $names "hami-device-node-config" | uniq) }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $maps }}
{{- end }}

{{/*
The tag of our image. An integer from --set is exact. Any other number has become a float, from which the text cannot be
recovered: 1.10 is 1.1, 1.0 is 1, and 0123456 is 42798.
*/}}
{{- define "hami-plugin.tag" -}}
{{- $tag := .Values.image.tag }}
{{- if kindIs "float64" $tag }}
{{- fail (printf "image.tag was read as the number %v, which may not be the tag that you wrote; put it in quotes in the values file, or pass --set-string image.tag=TAG" $tag) }}
{{- end }}
{{- kindIs "int64" $tag | ternary $tag ($tag | default .Chart.AppVersion) }}
{{- end }}

{{/* Adds the registry to HAMi's short image names, which CRI-O can refuse and `helm upgrade --reuse-values` keeps. */}}
{{- define "hami-plugin.upstreamImage" -}}
{{ if hasPrefix "projecthami/" . }}docker.io/{{ end }}{{ . }}
{{- end }}

{{/* On the host's network the old daemon holds the port during an upgrade, so probes use a socket in the pod's own /tmp. */}}
{{- define "hami-plugin.probeSocket" -}}/tmp/probe.sock{{- end }}

{{- define "hami-plugin.probe" -}}
{{- if .root.Values.hostNetwork -}}
exec: {command: [python3, -m, hami_plugin.daemon.probe, {{ include "hami-plugin.probeSocket" . }}, {{ .path }}]}
{{- else -}}
httpGet: {path: {{ .path }}, port: {{ .root.Values.port }}}
{{- end }}
{{- end }}

{{/* What the daemon's container and the clean-up's have in common. */}}
{{- define "hami-plugin.container" -}}
{{- $root := .root }}
{{- $values := $root.Values }}
{{- $maps := .maps -}}
{{- $image := $values.image -}}
image: {{ $image.repository }}{{ if $image.digest }}@{{ $image.digest }}{{ else }}:{{ include "hami-plugin.tag" $root }}{{ end }}
imagePullPolicy: {{ $image.pullPolicy }}
# Variables rather than flags, so that `kubectl exec ... hami-plugin doctor` sees the same settings.
env:
  - name: NODE_NAME
    valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
  {{- $env := dict "HAMI_PLUGIN_SCHEDULER" $values.scheduler "HAMI_PLUGIN_VENDORS" (join "," $values.vendors) }}
  {{- if $values.taskPriorities }}{{ $_ := set $env "HAMI_PLUGIN_TASK_PRIORITIES" "true" }}{{ end }}
  {{- if ne (($values.env | default dict).HAMI_PLUGIN_REPAIR | default $values.repair | default "report") "report" }}
  {{- $_ := set $env "HAMI_PLUGIN_REPAIR" $values.repair }}
  {{- $_ := set $env "HAMI_PLUGIN_REPAIR_LIMIT" ($values.repairLimit | default 3 | toString) }}
  {{- $_ := set $env "HAMI_PLUGIN_REPAIR_NAMESPACE" $root.Release.Namespace }}
  {{- end }}
  {{- $_ := set $env "HAMI_PLUGIN_HOST_ROOT" "/host" }}
  {{- $_ := set $env "HAMI_PLUGIN_LISTEN" (printf ":%v" $values.port) }}
  {{- if $values.hostNetwork }}{{ $_ := set $env "HAMI_PLUGIN_PROBE_SOCKET" (include "hami-plugin.probeSocket" .) }}{{ end }}
  {{- $_ := set $env "HAMI_PLUGIN_LIMITER_SOURCE" "/var/lib/hami-plugin/limiters" }}
  {{- range $name, $names := dict "HAMI_PLUGIN_CONFIG_FILE" $maps.device "HAMI_PLUGIN_NODE_CONFIG_FILE" $maps.node }}
  {{- if $names }}{{ $_ := set $env $name (printf "/etc/hami-plugin/%s" (join ",/etc/hami-plugin/" $names)) }}{{ end }}
  {{- end }}
  {{- range $name, $value := $values.env }}{{ $_ := set $env $name (toString $value) }}{{ end }}
  {{- range $name, $value := $env }}
  {{- if $value }}
  - name: {{ $name }}
    value: {{ $value | quote }}
  {{- end }}
  {{- end }}
securityContext:
  privileged: true
  readOnlyRootFilesystem: true
resources:
  {{- toYaml $values.resources | nindent 2 }}
volumeMounts:
  - {name: host, mountPath: /host, mountPropagation: HostToContainer}
  - {name: kubelet, mountPath: /var/lib/kubelet, mountPropagation: HostToContainer}
  - {name: state, mountPath: /var/lib/hami-plugin}
  - {name: tmp, mountPath: /tmp}
  {{- range $i, $name := concat $maps.device $maps.node | uniq }}
  - {name: config-{{ $i }}, mountPath: /etc/hami-plugin/{{ $name }}, readOnly: true}
  {{- end }}
  {{- with $values.extraVolumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{- define "hami-plugin.volumes" -}}
volumes:
  - {name: host, hostPath: {path: /, type: Directory}}
  - {name: kubelet, hostPath: {path: {{ .root.Values.kubeletDir }}, type: Directory}}
  - {name: state, hostPath: {path: {{ .root.Values.stateDir }}, type: DirectoryOrCreate}}
  - {name: tmp, emptyDir: {}}
  {{- range $i, $name := concat .maps.device .maps.node | uniq }}
  - {name: config-{{ $i }}, configMap: {name: {{ $name }}, optional: true}}
  {{- end }}
  {{- with .root.Values.extraVolumes }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}
