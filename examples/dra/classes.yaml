# Made by scripts/render-manifest classes. The chart installs the same; see docs/schedulers/dra.md.
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: "hami-core-gpu.project-hami.io"
spec:
  selectors:
    - cel:
        expression: device.driver == 'hami-core-gpu.project-hami.io' && device.attributes['hami-core-gpu.project-hami.io'].type == 'hami-gpu'
  extendedResourceName: nvidia.com/gpu
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: "gpu.nvidia.com"
spec:
  selectors:
    - cel:
        expression: device.driver in ['gpu.nvidia.com', 'hami-core-gpu.project-hami.io'] && 'type' in device.attributes['gpu.nvidia.com'] && device.attributes['gpu.nvidia.com'].type == 'gpu'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: "mig.nvidia.com"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: "ascend.project-hami.io"
spec:
  selectors:
    - cel:
        expression: device.driver == 'ascend.project-hami.io' && device.attributes['ascend.project-hami.io'].type in ['NPU', 'HAMivNPUCore']
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: "npu.huawei.com"
spec:
  selectors:
    - cel:
        expression: device.driver == 'npu.huawei.com' || device.driver == 'ascend.project-hami.io' && device.attributes['ascend.project-hami.io'].type in ['NPU', 'HAMivNPUCore']
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: "neuron.aws.com"
spec:
  selectors:
    - cel:
        expression: device.driver == 'neuron.aws.com' && device.attributes['neuron.aws.com'].resourceType == 'neuron_device'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: "gpu.amd.com"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.amd.com' && device.attributes['gpu.amd.com'].type != 'reserved'
