{{/*
Chooses the ConfigMaps to mount. Returns JSON with their names under `device` and `node`, and under `required` the kinds
of config without which a new node must offer nothing.

A ConfigMap that does not exist is mounted as an empty folder. That may count as "there is no config" only where the chart
has looked at the cluster and found none, which it cannot do under `helm template`. Under HAMi the daemon always waits.
Under DRA the names are HAMi's and Volcano's, so that a node which moves there from either keeps its filters.
*/}}
{{- define "hami-plugin.configMaps" -}}
{{- $scheduler := .Values.scheduler }}
{{- $values := .Values.configMaps | default dict }}
{{- $followsHami := has $scheduler (list "hami" "dra") }}
{{- $followsVolcano := has $scheduler (list "volcano" "dra") }}
{{- $kinds := dict
  "device" (dict "hamiSuffix" "-scheduler-device" "key" "device-config.yaml" "volcano" "volcano-vgpu-device-config")
  "node" (dict "hamiSuffix" "-device-plugin" "key" "config.json" "volcano" "volcano-vgpu-node-config")
}}
{{- $maps := dict "required" list }}
{{- $listing := dict }}

{{- range $kind, $sign := $kinds }}
{{- $given := get $values $kind }}
{{- $isRequired := false }}
{{- if or (kindIs "slice" $given) $given }}
  {{- $_ := set $maps $kind (kindIs "slice" $given | ternary $given (list $given) | compact) }}
  {{- $isRequired = not (empty (get $maps $kind)) }}
{{- else }}
  {{- if and (ne $scheduler "none") (empty $listing) }}{{ $listing = lookup "v1" "ConfigMap" "" "" }}{{ end }}
  {{- $hamisHere := list }}
  {{- $here := list }}
  {{- $elsewhere := list }}
  {{- range $map := $listing.items }}
    {{- $name := $map.metadata.name }}
    {{- $mentionsHami := contains "hami" (printf "%s %v" $name $map.metadata.labels) }}
    {{- $isHamis := and $followsHami $mentionsHami (hasSuffix $sign.hamiSuffix $name) (hasKey ($map.data | default dict) $sign.key) }}
    {{- if or $isHamis (and $followsVolcano (eq $name $sign.volcano)) }}
      {{- if eq $map.metadata.namespace $.Release.Namespace }}
        {{- $here = append $here $name }}
        {{- if $isHamis }}{{ $hamisHere = append $hamisHere $name }}{{ end }}
      {{- else }}
        {{- $elsewhere = append $elsewhere $map.metadata }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- if gt (len $hamisHere) 1 }}
    {{- fail (printf "Several ConfigMaps could be HAMi's %s config (%s). Choose one with --set configMaps.%s=NAME." $kind (join ", " $hamisHere) $kind) }}
  {{- end }}
  {{- $isOutOfReach := and (empty $here) (not (empty $elsewhere)) }}
  {{- if and $isOutOfReach (eq $scheduler "hami") }}
    {{- $found := first $elsewhere }}
    {{- fail (printf "HAMi's ConfigMap %s is in the namespace %s. A pod can mount only the ConfigMaps of its own namespace, so install with -n %s." $found.name $found.namespace $found.namespace) }}
  {{- end }}
  {{- $isRequired = and (ne $scheduler "none") (or (empty $listing) $isOutOfReach) }}

  {{- $names := $hamisHere }}
  {{- if and (empty $names) (or $followsHami (and (eq $scheduler "none") (eq $kind "node"))) }}
    {{- $names = list (printf "hami%s" $sign.hamiSuffix) }}
  {{- end }}
  {{- if and (eq $kind "node") $followsHami }}
    {{- range $name := $maps.device }}
      {{- if hasSuffix "-scheduler-device" $name }}
        {{- $names = append $names (printf "%s-device-plugin" (trimSuffix "-scheduler-device" $name)) }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- if and $followsVolcano (or (eq $kind "node") (empty $hamisHere)) }}{{ $names = append $names $sign.volcano }}{{ end }}
  {{- if eq $kind "node" }}{{ $names = append $names "hami-device-node-config" }}{{ end }}
  {{- $_ := set $maps $kind (uniq $names) }}
{{- end }}
{{- if and $isRequired (ne $scheduler "hami") }}{{ $_ := set $maps "required" (append $maps.required $kind) }}{{ end }}
{{- end }}
{{- toJson $maps }}
{{- end }}
