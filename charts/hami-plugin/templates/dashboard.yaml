{{- $dashboard := .Values.dashboard | default dict }}
{{- if $dashboard.enabled }}
{{- $name := printf "%s-dashboard" (include "hami-plugin.fullname" .) }}
{{- $labels := mergeOverwrite (dict "grafana_dashboard" "1") ($dashboard.labels | default dict) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "hami-plugin.metadata" (dict "name" $name "root" . "namespace" $dashboard.namespace "labels" $labels) | nindent 2 }}
  {{- with $dashboard.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  hami-plugin.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
