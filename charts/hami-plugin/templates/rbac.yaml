{{- $account := .Values.serviceAccount | default dict }}
{{- if ne (toString $account.create) "false" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "hami-plugin.metadata" (dict "name" (include "hami-plugin.serviceAccountName" .) "root" .) | nindent 2 }}
  {{- with $account.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- if ne (toString (.Values.rbac | default dict).create) "false" }}
{{- $name := include "hami-plugin.clusterRoleName" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "hami-plugin.clusterMetadata" (dict "name" $name "root" $) | nindent 2 }}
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
    verbs: [list, watch, {{ if eq .Values.scheduler "dra" }}create, update, {{ end }}delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # This rule allows nothing. The admission policies recognise the daemon by it if Kustomize renames or moves its account.
  - apiGroups: [hami-plugin.io]
    resources: [policies]
    resourceNames: [{{ include "hami-plugin.id" . | quote }}]
    verbs: [obey]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "hami-plugin.clusterMetadata" (dict "name" $name "root" $) | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name | quote }}
{{ include "hami-plugin.subjects" . }}
{{- end }}
