{{- range $vendor, $limiter := .Values.limiters }}
{{- if and $limiter.enabled (or (not $.Values.vendors) (has $vendor $.Values.vendors)) }}
{{- $name := printf "%s-%s-limiter" (include "hami-plugin.fullname" $) $vendor | trunc 63 | trimSuffix "-" }}
---
# This DaemonSet is separate from the daemon's, so that other vendors' nodes never pull this image or wait for it.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "hami-plugin.metadata" (dict "name" $name "root" $) | nindent 2 }}
spec:
  {{- include "hami-plugin.placement" (dict "name" $name "root" $ "nodeSelector" $limiter.nodeSelector) | nindent 2 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      containers:
        - name: copy
          image: {{ include "hami-plugin.upstreamImage" $limiter.image }}
          command:
            - sh
            - -ec
            - |
              for file in {{ $limiter.files }}; do
                cp "$file" /limiters/.{{ $vendor }}
                mv /limiters/.{{ $vendor }} "/limiters/${file##*/}"
              done
              while :; do sleep 86400; done
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          securityContext:
            runAsUser: 0
            seLinuxOptions: {type: spc_t}  # a host path is never relabelled
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 1m, memory: 8Mi}
            limits: {memory: 64Mi}
          volumeMounts:
            - {name: limiters, mountPath: /limiters}
      volumes:
        - {name: limiters, hostPath: {path: {{ $.Values.stateDir }}/limiters, type: DirectoryOrCreate}}
{{- end }}
{{- end }}
