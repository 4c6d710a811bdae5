{{- define "hami-plugin.metadata" -}}
name: {{ .name }}
namespace: {{ .root.Release.Namespace }}
labels:
  app.kubernetes.io/name: {{ .name }}
{{- end }}

{{/* The part of a DaemonSet's spec that all three kinds share, down to the pod's placement. */}}
{{- define "hami-plugin.placement" -}}
selector:
  matchLabels:
    app.kubernetes.io/name: {{ .name }}
template:
  metadata:
    labels:
      app.kubernetes.io/name: {{ .name }}
      hami.io/webhook: ignore
  spec:
    priorityClassName: system-node-critical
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
