{{- /* The rights that inspect, why, capacity and top need. A release's name has no colon, so these names are its own. */}}
{{- if ne (toString (.Values.rbac | default dict).create) "false" }}
{{- $viewer := .Values.viewer | default dict }}
{{- $fullname := include "hami-plugin.fullname" . }}
{{- $name := printf "%s:viewer:%s" $fullname .Release.Namespace }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "hami-plugin.clusterMetadata" (dict "name" $name "root" $) | nindent 2 }}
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
{{- if $viewer.subjects }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "hami-plugin.clusterMetadata" (dict "name" $name "root" $) | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name | quote }}
subjects:
  {{- toYaml $viewer.subjects | nindent 2 }}
{{- if $viewer.top }}
{{- $metadata := dict "name" (printf "%s:top" $fullname) "root" $ "labels" (dict "app.kubernetes.io/name" $fullname) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "hami-plugin.metadata" $metadata | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods/proxy]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "hami-plugin.metadata" $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $metadata.name | quote }}
subjects:
  {{- toYaml $viewer.subjects | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
