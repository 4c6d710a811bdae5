{{- $parts := dict "root" . "maps" (include "hami-plugin.configMaps" . | fromJson) -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "hami-plugin.metadata" (dict "name" .Release.Name "root" .) | nindent 2 }}
spec:
  # Pods bound while no plugin is registered fail for good, so the new daemon starts before the old one stops.
  minReadySeconds: 10
  updateStrategy:
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  {{- include "hami-plugin.placement" (dict "name" .Release.Name "root" . "nodeSelector" dict "component" "daemon") | nindent 2 }}
      serviceAccountName: {{ .Release.Name }}
      # A pod's two calls and a handover can together outlast the default.
      terminationGracePeriodSeconds: 60
      hostPID: {{ ne (toString .Values.hostPID) "false" }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      containers:
        - name: hami-plugin
          {{- include "hami-plugin.container" $parts | nindent 10 }}
          {{- if not .Values.hostNetwork }}
          ports:
            - {name: metrics, containerPort: {{ .Values.port }}}
          {{- end }}
          readinessProbe:
            {{ include "hami-plugin.probe" (dict "root" . "path" "/readyz") }}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            {{ include "hami-plugin.probe" (dict "root" . "path" "/healthz") }}
            periodSeconds: 20
            timeoutSeconds: 5
            failureThreshold: 3
      {{- include "hami-plugin.volumes" $parts | nindent 6 }}
