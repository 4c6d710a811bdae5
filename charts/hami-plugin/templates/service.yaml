{{- /* `helm upgrade --reuse-values` leaves out the values that an earlier chart lacked. */}}
{{- $service := .Values.service | default dict }}
{{- if ne (toString $service.enabled) "false" }}
# With the label and the port name by which HAMi's and its WebUI's ServiceMonitors find upstream's monitor.
apiVersion: v1
kind: Service
metadata:
  {{- include "hami-plugin.metadata" (dict "name" (printf "%s-monitor" .Release.Name) "root" .) | nindent 2 }}
    app.kubernetes.io/component: hami-device-plugin
    {{- with $service.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: {{ .Release.Name }}
  ports:
    - {name: monitorport, port: {{ .Values.port }}}
{{- end }}
