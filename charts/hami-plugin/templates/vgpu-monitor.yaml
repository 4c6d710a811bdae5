{{- if .Values.vgpuMonitor.enabled }}
{{- $name := printf "%s-vgpu-monitor" .Release.Name }}
{{- $hook := .Values.vgpuMonitor.hookPath }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "hami-plugin.metadata" (dict "name" $name "root" .) | nindent 2 }}
spec:
  {{- include "hami-plugin.placement" (dict "name" $name "root" . "nodeSelector" .Values.vgpuMonitor.nodeSelector) | nindent 2 }}
      serviceAccountName: {{ .Release.Name }}
      hostPID: true
      {{- with .Values.vgpuMonitor.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      containers:
        - name: vgpu-monitor
          image: {{ include "hami-plugin.upstreamImage" .Values.vgpuMonitor.image }}
          command: [vGPUmonitor]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: HOOK_PATH, value: {{ $hook }}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
          ports:
            - {name: metrics, containerPort: 9394}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [SYS_ADMIN]}
          volumeMounts:
            - {name: caches, mountPath: {{ $hook }}/containers}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: caches, hostPath: {path: {{ $hook }}/containers, type: DirectoryOrCreate}}
        - {name: tmp, hostPath: {path: /tmp}}
{{- end }}
