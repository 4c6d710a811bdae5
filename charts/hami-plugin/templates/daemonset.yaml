{{- $parts := dict "root" . "maps" (include "hami-plugin.configMaps" . | fromJson) }}
{{- include "hami-plugin.checkOtherReleases" . }}
{{- $strategy := .Values.updateStrategy | default dict }}
{{- $rolling := mergeOverwrite (dict "maxSurge" "10%" "maxUnavailable" 0) ($strategy.rollingUpdate | default dict) }}
{{- $zero := list "0" "0%" }}
{{- $isRolling := ne (toString $strategy.type) "OnDelete" }}
{{- if and $isRolling (eq (has (toString $rolling.maxSurge) $zero) (has (toString $rolling.maxUnavailable) $zero)) }}
{{- fail "Exactly one of maxSurge and maxUnavailable under updateStrategy.rollingUpdate must be 0. To set the pace of an upgrade, change maxSurge only. With maxSurge: 0 the old daemon stops before the new one starts, and device pods that arrive in between fail." }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "hami-plugin.metadata" (dict "root" .) | nindent 2 }}
spec:
  minReadySeconds: 10
  updateStrategy:
    {{- if $isRolling }}
    type: RollingUpdate
    # Pods that arrive while no plugin is registered fail for good. With maxSurge the new daemon starts before the old one stops.
    rollingUpdate:
      {{- toYaml $rolling | nindent 6 }}
    {{- else }}
    type: OnDelete
    {{- end }}
  {{- include "hami-plugin.placement" (dict "name" (include "hami-plugin.fullname" .) "root" . "nodeSelector" dict "component" "daemon") | nindent 2 }}
      serviceAccountName: {{ include "hami-plugin.serviceAccountName" . | quote }}
      # Finishing a pod's admission and then handing over to the new daemon can take longer than the default 30 seconds.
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
