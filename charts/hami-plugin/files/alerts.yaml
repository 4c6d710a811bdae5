# Prometheus rules. With the Prometheus operator, put `groups` under the `spec` of a PrometheusRule.
groups:
  - name: hami-plugin
    rules:
      - alert: HamiPluginNotReady
        expr: hami_plugin_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "hami-plugin on {{ $labels.node }} is not ready; /readyz and the node's Events say why"
      # A daemon that has crashed exports nothing. Its target is known by the job's name, or by what it exported before.
      - alert: HamiPluginDown
        expr: up{job=~".*hami-plugin.*"} == 0 or (up == 0 and on (job, instance) last_over_time(hami_plugin_ready[1d]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "hami-plugin on {{ or $labels.node $labels.instance }} does not answer, so no fault is seen there; read its pod's log"
      - alert: AcceleratorUnhealthy
        expr: hami_plugin_device_healthy == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.node }} is unhealthy"
      - alert: DeviceAllocationsRefused
        expr: increase(hami_plugin_allocations_total{outcome="refused"}[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Pods on {{ $labels.node }} are refused {{ $labels.resource }}; their status says why"
      - alert: HamiPluginConfigInvalid
        expr: hami_plugin_problems{code="ConfigInvalid"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} cannot use its {{ $labels.vendor }} config"
      - alert: DevicePluginKeepsRegistering
        expr: increase(hami_plugin_registrations_total[15m]) > 10
        labels: {severity: warning}
        annotations:
          summary: "The kubelet on {{ $labels.node }} keeps dropping {{ $labels.resource }}"
      - alert: ContainerNearDeviceMemoryLimit
        expr: hami_plugin_container_memory_used_bytes / hami_plugin_container_memory_allocated_bytes > 0.95
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} uses {{ $value | humanizePercentage }} of its device memory"
      - alert: DeviceHolderIdle
        expr: hami_plugin_container_idle_seconds > 2 * 3600
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has left {{ $labels.device }} idle for {{ $value | humanizeDuration }}"
      - alert: ContainerExceedsDeviceShare
        expr: hami_plugin_container_share_exceeded == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} stays above its share of {{ $labels.device }}"
      - alert: ContainerUsesUnallocatedDevice
        expr: hami_plugin_container_unallocated_use == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} uses {{ $labels.device }}, which it was not given"
      - alert: HostProcessUsesDevice
        expr: hami_plugin_device_host_processes > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A process outside any pod uses {{ $labels.device }} on {{ $labels.node }}"
      - alert: DeviceProcessesUnlisted
        expr: hami_plugin_device_processes_listed == 0 and hami_plugin_device_healthy == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Use outside a share goes unnoticed on {{ $labels.device }} of {{ $labels.node }}; see the daemon's log"
