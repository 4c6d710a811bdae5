{{- if ne (toString (.Values.admission | default dict).variables) "false" }}
{{- $name := printf "%s.variables" (include "hami-plugin.id" .) }}
# This policy only warns. The daemon overrules such a variable or refuses the pod later, when its author may not be watching.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "hami-plugin.clusterMetadata" (dict "name" $name "root" $) | nindent 2 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
      - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [deployments, statefulsets, daemonsets]}
      - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [jobs, cronjobs]}
  variables:
    - name: pod
      expression: >-
        request.resource.resource == 'pods' ? dyn(object).spec :
        request.resource.resource == 'cronjobs' ? dyn(object).spec.jobTemplate.spec.template.spec : dyn(object).spec.template.spec
    # A privileged container has every device whatever its variables say.
    - name: containers
      expression: >-
        (variables.pod.containers + variables.pod.?initContainers.orValue([]) + variables.pod.?ephemeralContainers.orValue([]))
        .filter(container, has(container.env) && !container.?securityContext.?privileged.orValue(false))
    # The variables that carry a share, each with the values that cannot widen it.
    - name: harmless
      expression: >-
        {'NVIDIA_VISIBLE_DEVICES': ['', 'none', 'void'], 'ASCEND_VISIBLE_DEVICES': ['', 'void'],
        'ASCEND_RUNTIME_OPTIONS': ['', 'NODRV'], 'RECORD_KERNEL_INTERVAL': ['1']}
    # HAMi's webhook writes the configured GPU_CORE_UTILIZATION_POLICY into pods, so only a template shows the user's own.
    - name: found
      expression: >-
        variables.containers.map(container, container.env.filter(variable,
        variable.name in variables.harmless
        ? has(variable.valueFrom) || !(variable.?value.orValue('') in variables.harmless[variable.name])
        : variable.name == 'GPU_CORE_UTILIZATION_POLICY'
        ? request.resource.resource != 'pods' && variable.?value.orValue('').lowerAscii() == 'disable'
        : variable.name == 'NEURON_RT_VISIBLE_CORES'
        ? container.?resources.?limits[?'aws.amazon.com/neuroncore'].hasValue()
        : variable.name.matches('^(CUDA_DEVICE_(MEMORY|SM)_LIMIT(_[0-9]+)?|CUDA_DEVICE_MEMORY_SHARED_CACHE)$')
        || variable.name in ['CUDA_REDIRECT', 'CUDA_DISABLE_CONTROL', 'ASCEND_VNPU_SPECS', 'AMD_VISIBLE_DEVICES']
        || variable.name.matches('^(HSA_CU_MASK(_SKIP_INIT)?|HIP_DEVICE_MEMORY_(LIMIT(_[0-9]+)?|SHARED_CACHE))$')
        || variable.name.matches('^NPU_(MEM_QUOTA|PRIORITY|(GLOBAL|LOCAL)_SHM_PATH|TOKEN_SCALE|AVG_ALPHA|FIXED_SHARE_RATIO)$')
        ).map(variable, string(variable.name)).join(', ')).filter(names, names != '')
  validations:
    - expression: size(variables.found) == 0
      messageExpression: >-
        'remove ' + variables.found.join(', ') + ' from env, and ask for devices under resources. ' +
        'Such a variable sets a device share, so hami-plugin may overrule it or refuse the pod'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "hami-plugin.clusterMetadata" (dict "name" $name "root" $) | nindent 2 }}
spec:
  policyName: {{ $name }}
  validationActions: [Warn]
{{- end }}
