{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "hami-plugin.metadata" (dict "name" .Release.Name "root" .) | nindent 2 }}
    {{- with .Values.podMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ .Release.Name }}
  podMetricsEndpoints:
    - interval: {{ .Values.podMonitor.interval }}
      {{- if not .Values.hostNetwork }}
      port: metrics
      {{- end }}
      honorLabels: true  # a series names the tenant's namespace, pod and container, not the daemon's
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        {{- if .Values.hostNetwork }}
        - {sourceLabels: [__meta_kubernetes_pod_ip], targetLabel: __address__, replacement: "$1:{{ .Values.port }}"}
        {{- end }}
{{- end }}
