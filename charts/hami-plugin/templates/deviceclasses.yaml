{{- /*
The DeviceClasses of this release, as a YAML list. One that exists and is not this release's is marked `foreign`.
Without a cluster none can be seen, so the value `deviceClasses` may also list the classes to make.
The classes gpu.nvidia.com and npu.huawei.com also select their own driver's devices, which other nodes may still have.
*/}}
{{- define "hami-plugin.deviceClasses" }}
{{- if and (eq .Values.scheduler "dra") (ne (toString .Values.deviceClasses) "false") }}
{{- $gpus := "hami-core-gpu.project-hami.io" }}
{{- $npus := "ascend.project-hami.io" }}
{{- $ours := "device.driver == '%[1]s' && device.attributes['%[1]s'].%[2]s" }}
{{- $chips := printf $ours $npus "type in ['NPU', 'HAMivNPUCore']" }}
{{- $cards := printf "device.driver in ['gpu.nvidia.com', '%s'] && 'type' in %[2]s && %[2]s.type == 'gpu'" $gpus "device.attributes['gpu.nvidia.com']" }}
{{- $classes := list
  (dict "vendor" "nvidia" "name" $gpus "test" (printf $ours $gpus "type == 'hami-gpu'") "resource" "nvidia.com/gpu")
  (dict "vendor" "nvidia" "name" "gpu.nvidia.com" "test" $cards)
  (dict "vendor" "nvidia" "name" "mig.nvidia.com" "test" (printf $ours "gpu.nvidia.com" "type == 'mig'"))
  (dict "vendor" "ascend" "name" $npus "test" $chips)
  (dict "vendor" "ascend" "name" "npu.huawei.com" "test" (printf "device.driver == 'npu.huawei.com' || %s" $chips))
  (dict "vendor" "neuron" "name" "neuron.aws.com" "test" (printf $ours "neuron.aws.com" "resourceType == 'neuron_device'"))
  (dict "vendor" "amd" "name" "gpu.amd.com" "test" (printf $ours "gpu.amd.com" "type != 'reserved'"))
}}
{{- $known := list }}
{{- range $classes }}{{ $known = append $known .name }}{{ end }}
{{- $wanted := kindIs "slice" .Values.deviceClasses | ternary .Values.deviceClasses $known | compact }}
{{- range $wanted }}
{{- if not (has . $known) }}
{{- fail (printf "deviceClasses names %s, which this chart cannot make. Choose from %s." . (join ", " $known)) }}
{{- end }}
{{- end }}
{{- range $classes }}
{{- if and (has .name $wanted) (or (not $.Values.vendors) (has .vendor $.Values.vendors)) }}
{{- $existing := lookup "resource.k8s.io/v1" "DeviceClass" "" .name }}
{{- $release := dig "metadata" "annotations" "meta.helm.sh/release-name" "" $existing }}
{{- $namespace := dig "metadata" "annotations" "meta.helm.sh/release-namespace" "" $existing }}
{{- $isOurs := and (eq $release $.Release.Name) (eq $namespace $.Release.Namespace) }}
- {{ set . "foreign" (and (not (empty $existing)) (not $isOurs)) | toJson }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- range include "hami-plugin.deviceClasses" . | fromYamlArray }}
{{- if not .foreign }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  {{- include "hami-plugin.clusterMetadata" (dict "name" .name "root" $) | nindent 2 }}
spec:
  selectors:
    - cel:
        expression: {{ .test }}
  {{- with .resource }}
  extendedResourceName: {{ . }}
  {{- end }}
{{- end }}
{{- end }}
