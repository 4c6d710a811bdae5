{{- $service := .Values.service | default dict }}
{{- if ne (toString $service.enabled) "false" }}
{{- $name := printf "%s-monitor" (include "hami-plugin.fullname" . | replace "." "-") }}
{{- $labels := mergeOverwrite (dict "app.kubernetes.io/component" "hami-device-plugin") ($service.labels | default dict) }}
# The ServiceMonitors of HAMi and its WebUI find this Service by its component label and its port name.
apiVersion: v1
kind: Service
metadata:
  {{- include "hami-plugin.metadata" (dict "name" $name "root" . "labels" $labels) | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: {{ include "hami-plugin.fullname" . | quote }}
  ports:
    - {name: monitorport, port: {{ .Values.port }}}
{{- end }}
