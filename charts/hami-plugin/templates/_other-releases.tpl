{{/*
Stops when another release's daemon would run on this release's nodes, where the two would take the devices from each other.
It judges only what is certain: neither has an affinity, and one nodeSelector contains the other.
*/}}
{{- define "hami-plugin.checkOtherReleases" -}}
{{- $ours := .Values.nodeSelector | default dict }}
{{- range $other := (lookup "apps/v1" "DaemonSet" "" "").items }}
  {{- $pod := $other.spec.template }}
  {{- $isDaemon := eq (dig "metadata" "labels" "hami-plugin.io/component" "" $pod) "daemon" }}
  {{- /* Any tenant can use the label, and must not be able to block an upgrade. */}}
  {{- $isPrivileged := dig "securityContext" "privileged" false (first $pod.spec.containers) }}
  {{- $release := dig "annotations" "meta.helm.sh/release-name" "" $other.metadata }}
  {{- $isOurs := and (eq $other.metadata.namespace $.Release.Namespace) (or (eq $release $.Release.Name) (eq $other.metadata.name (include "hami-plugin.fullname" $))) }}
  {{- if and $isDaemon $isPrivileged (not (or $isOurs $other.metadata.deletionTimestamp $pod.spec.affinity $.Values.affinity)) }}
    {{- $theirs := $pod.spec.nodeSelector | default dict }}
    {{- $shared := 0 }}
    {{- range $key, $value := $theirs }}
      {{- if and (hasKey $ours $key) (eq (get $ours $key | toString) $value) }}{{ $shared = add1 $shared }}{{ end }}
    {{- end }}
    {{- if eq $shared (min (len $ours) (len $theirs)) }}
      {{- fail (printf "The DaemonSet %s/%s already runs hami-plugin on nodes that this release selects too. A node needs exactly one daemon, so give the two different nodeSelectors, for example with --set-string 'nodeSelector.hami-plugin\\.io/enabled=dra'." $other.metadata.namespace $other.metadata.name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
