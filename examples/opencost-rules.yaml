# Makes OpenCost bill a quarter of a card as a quarter. Switch off its own series of this name; see docs/operate/chargeback.md.
groups:
  - name: hami-plugin-opencost
    rules:
      # Once this series exists OpenCost reads no other, so the second half covers nodes under another plugin.
      - record: container_gpu_allocation
        expr: |
          sum by (node, namespace, pod, container) (
            max by (node, device, namespace, pod, container) (hami_plugin_container_device_fraction{vendor="nvidia"})
          )
          or
          max by (node, namespace, pod, container) (
            kube_pod_container_resource_requests{resource="nvidia_com_gpu", node!=""}
            unless on (node) last_over_time(hami_plugin_container_device_fraction{vendor="nvidia"}[1h])
          )
