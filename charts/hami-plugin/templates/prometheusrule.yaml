{{- $rule := .Values.prometheusRule | default dict }}
{{- if $rule.enabled }}
{{- $groups := list }}
{{- range $switch, $file := dict "alerts" "files/alerts.yaml" "recordingRules" "files/recording-rules.yaml" }}
{{- if ne (toString (get $rule $switch)) "false" }}{{ $groups = concat $groups ($.Files.Get $file | fromYaml).groups }}{{ end }}
{{- end }}
{{- if not $groups }}
{{- fail "prometheusRule.alerts and prometheusRule.recordingRules are both false. Switch one on, or set prometheusRule.enabled=false." }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "hami-plugin.metadata" (dict "root" . "namespace" $rule.namespace "labels" $rule.labels) | nindent 2 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
