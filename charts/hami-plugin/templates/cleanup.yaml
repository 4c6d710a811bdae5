{{- with .Values.cleanupNode }}
{{- $parts := dict "root" $ "maps" (set (include "hami-plugin.configMaps" $ | fromJson) "required" list) }}
{{- $name := printf "%s-cleanup" (include "hami-plugin.fullname" $) -}}
apiVersion: v1
kind: Pod
metadata:
  {{- include "hami-plugin.metadata" (dict "name" $name "root" $ "labels" (dict "hami.io/webhook" "ignore")) | nindent 2 }}
spec:
  nodeName: {{ . | quote }}
  restartPolicy: Never
  hostNetwork: {{ $.Values.hostNetwork }}
  serviceAccountName: {{ include "hami-plugin.serviceAccountName" $ | quote }}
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
