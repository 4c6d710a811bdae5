{{- with .Values.cleanupNode }}
{{- $parts := dict "root" $ "maps" (include "hami-plugin.configMaps" $ | fromJson) -}}
apiVersion: v1
kind: Pod
metadata:
  {{- include "hami-plugin.metadata" (dict "name" (printf "%s-cleanup" $.Release.Name) "root" $) | nindent 2 }}
    hami.io/webhook: ignore
spec:
  nodeName: {{ . }}
  restartPolicy: Never
  hostNetwork: {{ $.Values.hostNetwork }}
  serviceAccountName: {{ $.Release.Name }}
  tolerations:
    - operator: Exists
  {{- with $.Values.imagePullSecrets }}
  imagePullSecrets:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  containers:
    - name: cleanup
      args: [cleanup]
      {{- include "hami-plugin.container" $parts | nindent 6 }}
  {{- include "hami-plugin.volumes" $parts | nindent 2 }}
{{- end }}
