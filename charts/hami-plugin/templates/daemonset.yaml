{{- $scheduler := .Values.scheduler }}
{{- $deviceDefaults := dict "hami" (list "hami-scheduler-device") "volcano" (list "volcano-vgpu-device-config") "none" (list) }}
{{- if not (hasKey $deviceDefaults $scheduler) }}
{{- fail "scheduler must be hami, volcano or none" }}
{{- end }}
{{- $device := get $deviceDefaults $scheduler }}
{{- $node := list (ternary "volcano-vgpu-node-config" "hami-device-plugin" (eq $scheduler "volcano")) "hami-device-node-config" }}
{{- if kindIs "slice" .Values.configMaps.device }}{{ $device = .Values.configMaps.device }}{{ end }}
{{- if kindIs "slice" .Values.configMaps.node }}{{ $node = .Values.configMaps.node }}{{ end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "hami-plugin.metadata" (dict "name" .Release.Name "root" .) | nindent 2 }}
spec:
  # Pods bound while no plugin is registered fail for good, so the new daemon starts before the old one stops.
  minReadySeconds: 10
  updateStrategy:
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  {{- include "hami-plugin.placement" (dict "name" .Release.Name "root" . "nodeSelector" dict) | nindent 2 }}
      serviceAccountName: {{ .Release.Name }}
      containers:
        - name: hami-plugin
          image: {{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          # Variables rather than flags, so that `kubectl exec ... hami-plugin doctor` sees the same settings.
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- $env := dict "HAMI_PLUGIN_SCHEDULER" $scheduler "HAMI_PLUGIN_VENDORS" (join "," .Values.vendors) }}
            {{- $_ := set $env "HAMI_PLUGIN_HOST_ROOT" "/host" }}
            {{- $_ := set $env "HAMI_PLUGIN_LISTEN" (printf ":%v" .Values.port) }}
            {{- $_ := set $env "HAMI_PLUGIN_LIMITER_SOURCE" "/var/lib/hami-plugin/limiters" }}
            {{- range $name, $maps := dict "HAMI_PLUGIN_CONFIG_FILE" $device "HAMI_PLUGIN_NODE_CONFIG_FILE" $node }}
            {{- if $maps }}{{ $_ := set $env $name (printf "/etc/hami-plugin/%s" (join ",/etc/hami-plugin/" $maps)) }}{{ end }}
            {{- end }}
            {{- range $name, $value := .Values.env }}{{ $_ := set $env $name (toString $value) }}{{ end }}
            {{- range $name, $value := $env }}
            {{- if $value }}
            - name: {{ $name }}
              value: {{ $value | quote }}
            {{- end }}
            {{- end }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          {{- if not .Values.hostNetwork }}
          ports:
            - {name: metrics, containerPort: {{ .Values.port }}}
          {{- end }}
          readinessProbe:
            httpGet: {path: /readyz, port: {{ .Values.port }}}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: {{ .Values.port }}}
            periodSeconds: 20
            timeoutSeconds: 5
            failureThreshold: 3
          volumeMounts:
            - {name: host, mountPath: /host, mountPropagation: HostToContainer}
            - {name: kubelet, mountPath: /var/lib/kubelet, mountPropagation: HostToContainer}
            - {name: state, mountPath: /var/lib/hami-plugin}
            - {name: tmp, mountPath: /tmp}
            {{- range $i, $name := concat $device $node | uniq }}
            - {name: config-{{ $i }}, mountPath: /etc/hami-plugin/{{ $name }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: host, hostPath: {path: /, type: Directory}}
        - {name: kubelet, hostPath: {path: {{ .Values.kubeletDir }}, type: Directory}}
        - {name: state, hostPath: {path: {{ .Values.stateDir }}, type: DirectoryOrCreate}}
        - {name: tmp, emptyDir: {}}
        {{- range $i, $name := concat $device $node | uniq }}
        - {name: config-{{ $i }}, configMap: {name: {{ $name }}, optional: true}}
        {{- end }}
