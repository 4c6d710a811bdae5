{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "hami-plugin.metadata" (dict "root" . "labels" .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ include "hami-plugin.fullname" . | quote }}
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
