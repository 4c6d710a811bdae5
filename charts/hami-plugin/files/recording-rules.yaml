# Devices held and used, for the dashboard's row of device-hours. See docs/operate/chargeback.md.
# The inner `max` counts a container once while two daemons report it, as during an upgrade.
groups:
  - name: hami-plugin-chargeback
    interval: 30s
    rules:
      - record: node_namespace_model:hami_plugin_devices_held:sum
        expr: |
          sum by (node, namespace, vendor, model) (
            max by (node, vendor, device, namespace, pod, container) (hami_plugin_container_device_fraction)
            * on (node, vendor, device) group_left (model)
            topk by (node, vendor, device) (1, max by (node, vendor, device, model) (hami_plugin_device_info))
          )
      - record: node_namespace_model:hami_plugin_devices_used:sum
        expr: |
          sum by (node, namespace, vendor, model) (
            max by (node, vendor, device, namespace, pod, container) (hami_plugin_container_cores_used_ratio)
            * on (node, vendor, device) group_left (model)
            topk by (node, vendor, device) (1, max by (node, vendor, device, model) (hami_plugin_device_info))
          )
