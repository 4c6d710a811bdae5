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
