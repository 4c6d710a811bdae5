{{- $policy := .Values.networkPolicy | default dict }}
{{- if $policy.enabled }}
{{- if .Values.hostNetwork }}
{{- fail "A NetworkPolicy does not apply to pods on the host's network. Set hostNetwork=false, or close the port in the node's firewall and set networkPolicy.enabled=false." }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "hami-plugin.metadata" (dict "root" .) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: {{ include "hami-plugin.fullname" . | quote }}
  policyTypes: [Ingress]
  {{- /* A rule with an empty `from` would admit everyone. */}}
  {{- with $policy.from }}
  ingress:
    - ports:
        - {protocol: TCP, port: {{ $.Values.port }}}
      from:
        {{- toYaml . | nindent 8 }}
  {{- end }}
{{- end }}
