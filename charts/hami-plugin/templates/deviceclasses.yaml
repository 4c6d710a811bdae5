{{- if and (eq .Values.scheduler "dra") (ne (toString .Values.deviceClasses) "false") }}
{{- $gpus := "hami-core-gpu.project-hami.io" }}
{{- $npus := "ascend.project-hami.io" }}
{{- range list
  (dict "vendor" "nvidia" "name" $gpus "driver" $gpus "test" "type == 'hami-gpu'" "resource" "nvidia.com/gpu")
  (dict "vendor" "nvidia" "name" "mig.nvidia.com" "driver" "gpu.nvidia.com" "test" "type == 'mig'")
  (dict "vendor" "ascend" "name" $npus "driver" $npus "test" "type in ['NPU', 'HAMivNPUCore']")
  (dict "vendor" "neuron" "name" "neuron.aws.com" "driver" "neuron.aws.com" "test" "resourceType == 'neuron_device'")
}}
{{- if or (not $.Values.vendors) (has .vendor $.Values.vendors) }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ .name }}
spec:
  selectors:
    - cel:
        expression: device.driver == '{{ .driver }}' && device.attributes['{{ .driver }}'].{{ .test }}
  {{- with .resource }}
  extendedResourceName: {{ . }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
