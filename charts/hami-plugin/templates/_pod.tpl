{{/* The part of a DaemonSet's spec that the daemon and the limiters share, down to the pod's placement. */}}
{{- define "hami-plugin.placement" -}}
selector:
  matchLabels:
    app.kubernetes.io/name: {{ .name | quote }}
template:
  metadata:
    labels:
      {{- $own := dict "app.kubernetes.io/name" .name "hami.io/webhook" "ignore" }}
      {{- with .component }}{{ $_ := set $own "hami-plugin.io/component" . }}{{ end }}
      {{- include "hami-plugin.labels" (list .root.Values.commonLabels .root.Values.podLabels $own) | nindent 6 }}
    {{- with .root.Values.podAnnotations }}
    annotations:
      {{- toYaml . | nindent 6 }}
    {{- end }}
  spec:
    priorityClassName: {{ hasKey .root.Values "priorityClassName" | ternary .root.Values.priorityClassName "system-node-critical" }}
    hostNetwork: {{ .root.Values.hostNetwork }}
    enableServiceLinks: false
    nodeSelector:
      {{- merge (dict) (.nodeSelector | default dict) (.root.Values.nodeSelector | default dict) | toYaml | nindent 6 }}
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
The tag of our image. An integer from --set is exact. Any other number has become a float, from which the text cannot be
recovered: 1.10 is 1.1, 1.0 is 1, and 0123456 is 42798.
*/}}
{{- define "hami-plugin.tag" -}}
{{- $tag := .Values.image.tag }}
{{- if kindIs "float64" $tag }}
{{- fail (printf "image.tag was read as the number %v, which may not be the tag that you wrote. Put it in quotes in the values file, or pass --set-string image.tag=TAG." $tag) }}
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
  {{- $repairs := ne (include "hami-plugin.repairLevel" $root) "report" }}
  {{- if and $repairs (not ($values.env | default dict).HAMI_PLUGIN_REPAIR_NAMESPACE) }}
  - name: HAMI_PLUGIN_REPAIR_NAMESPACE
    valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
  {{- end }}
  {{- $env := dict "HAMI_PLUGIN_SCHEDULER" $values.scheduler "HAMI_PLUGIN_VENDORS" (join "," $values.vendors) }}
  {{- if $values.taskPriorities }}{{ $_ := set $env "HAMI_PLUGIN_TASK_PRIORITIES" "true" }}{{ end }}
  {{- if $repairs }}
  {{- $_ := set $env "HAMI_PLUGIN_REPAIR" $values.repair }}
  {{- $_ := set $env "HAMI_PLUGIN_REPAIR_LIMIT" ($values.repairLimit | default 3 | toString) }}
  {{- end }}
  {{- $_ := set $env "HAMI_PLUGIN_HOST_ROOT" "/host" }}
  {{- $_ := set $env "HAMI_PLUGIN_LISTEN" (printf ":%v" $values.port) }}
  {{- if $values.hostNetwork }}{{ $_ := set $env "HAMI_PLUGIN_PROBE_SOCKET" (include "hami-plugin.probeSocket" .) }}{{ end }}
  {{- $_ := set $env "HAMI_PLUGIN_LIMITER_SOURCE" "/var/lib/hami-plugin/limiters" }}
  {{- range $name, $names := dict "HAMI_PLUGIN_CONFIG_FILE" $maps.device "HAMI_PLUGIN_NODE_CONFIG_FILE" $maps.node }}
  {{- if $names }}{{ $_ := set $env $name (printf "/etc/hami-plugin/%s" (join ",/etc/hami-plugin/" $names)) }}{{ end }}
  {{- end }}
  {{- $_ := set $env "HAMI_PLUGIN_REQUIRE_CONFIG" (join "," $maps.required) }}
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
