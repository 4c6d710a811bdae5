{{/*
Names, labels and the daemon's identity.
`helm upgrade --reuse-values` leaves out the values that an earlier chart lacked, so every newer value may be absent.
*/}}

{{/* The name that every object's name starts with. It is the release's name unless an override is set. */}}
{{- define "hami-plugin.fullname" -}}
{{- if .Values.fullnameOverride }}
{{- .Values.fullnameOverride }}
{{- else if contains (.Values.nameOverride | default "") .Release.Name }}
{{- .Release.Name }}
{{- else }}
{{- $name := printf "%s-%s" .Release.Name .Values.nameOverride }}
{{- if gt (len $name) 53 }}
{{- fail (printf "The name %s is longer than 53 characters. Shorten nameOverride, or set fullnameOverride." $name) }}
{{- end }}
{{- $name }}
{{- end }}
{{- end }}

{{/* Tells this release from every other in the cluster. A namespace has no dot in its name, so no two ids are equal. */}}
{{- define "hami-plugin.id" -}}
{{ include "hami-plugin.fullname" . }}.{{ .Release.Namespace }}
{{- end }}

{{/*
The name of the ClusterRole and its binding. In kube-system it is the name that daemonset.yaml has always used,
so that `kubectl apply` replaces the earlier role instead of leaving its rights behind.
*/}}
{{- define "hami-plugin.clusterRoleName" -}}
{{ include "hami-plugin.fullname" . }}{{ if ne .Release.Namespace "kube-system" }}:{{ .Release.Namespace }}{{ end }}
{{- end }}

{{/* Merges a list of label maps, in which a later map takes precedence. Numbers and booleans become text. */}}
{{- define "hami-plugin.labels" -}}
{{- $merged := dict }}
{{- range $labels := . }}
{{- range $key, $value := $labels }}
{{- if not (kindIs "invalid" $value) }}{{ $_ := set $merged $key (kindIs "string" $value | ternary $value (toJson $value)) }}{{ end }}
{{- end }}
{{- end }}
{{- toYaml $merged }}
{{- end }}

{{/* A namespaced object's metadata. Takes `root`, and optionally `name`, `namespace` and further `labels`. */}}
{{- define "hami-plugin.metadata" -}}
{{- $name := .name | default (include "hami-plugin.fullname" .root) -}}
name: {{ $name | quote }}
namespace: {{ .namespace | default .root.Release.Namespace | quote }}
labels:
  {{- include "hami-plugin.labels" (list .root.Values.commonLabels (dict "app.kubernetes.io/name" ($name | trunc 63 | trimAll "-.")) .labels) | nindent 2 }}
{{- end }}

{{/* A cluster-wide object's metadata. Takes `root` and `name`. */}}
{{- define "hami-plugin.clusterMetadata" -}}
name: {{ .name | quote }}
{{- with .root.Values.commonLabels }}
labels:
  {{- include "hami-plugin.labels" (list .) | nindent 2 }}
{{- end }}
{{- end }}

{{- define "hami-plugin.serviceAccountName" -}}
{{- $account := .Values.serviceAccount | default dict }}
{{- if and (eq (toString $account.create) "false") (not $account.name) }}
{{- fail "serviceAccount.create is false, so set serviceAccount.name to the ServiceAccount that you have made for the daemon." }}
{{- end }}
{{- if eq (toString $account.name) "default" }}
{{- fail "serviceAccount.name must not be default, because every pod of the namespace would then get the daemon's rights. Choose another name." }}
{{- end }}
{{- $account.name | default (include "hami-plugin.fullname" .) }}
{{- end }}

{{- define "hami-plugin.subjects" -}}
subjects:
  - kind: ServiceAccount
    name: {{ include "hami-plugin.serviceAccountName" . | quote }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}

{{/*
The match condition by which a policy recognises this release's daemon.
Kustomize can rename the ServiceAccount or move it to another namespace after rendering. It then updates the bindings but
not this text, so an account with a similar name also counts when it has the marker rule of this release's ClusterRole.
An administrator's wildcard covers that rule too, which the check of a second name reveals.
*/}}
{{- define "hami-plugin.isTheDaemon" -}}
{{- $account := include "hami-plugin.serviceAccountName" . }}
{{- $marker := "authorizer.group('hami-plugin.io').resource('policies').name('%s').check('obey').allowed()" -}}
matchConditions:
  - name: is-the-daemon
    expression: >-
      request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $account }}' ||
      (request.userInfo.username.matches(r'^system:serviceaccount:[^:]+:.*{{ regexQuoteMeta $account }}') &&
      {{ printf $marker (include "hami-plugin.id" .) }} &&
      !{{ printf $marker "never-granted" }})
{{- end }}

{{/* What the daemon may do about a fault. A variable under `env` takes precedence over the value `repair`. */}}
{{- define "hami-plugin.repairLevel" -}}
{{ (.Values.env | default dict).HAMI_PLUGIN_REPAIR | default .Values.repair | default "report" | lower }}
{{- end }}
