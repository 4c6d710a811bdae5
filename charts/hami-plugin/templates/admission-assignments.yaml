{{- $admission := .Values.admission | default dict }}
{{- if and (ne (toString $admission.assignments) "false") (has .Values.scheduler (list "hami" "volcano")) }}
{{- $name := printf "%s.assignments" (include "hami-plugin.id" .) }}
{{- $patterns := list
  `hami\.io/(vgpu-node|vgpu-time|bind-time|bind-phase|vgpu-mig-allocations|.+-devices-(allocated|to-allocate))`
  `volcano\.sh/(vgpu-node|vgpu-time|bind-time|bind-phase|vgpu-ids-new|devices-to-allocate)`
  `huawei\.com/(?i:ascend).*|predicate-time`
  `aws\.amazon\.com/predicate-node|AWS_NEURON_IDS|NEURON_(ALLOC_TIME|RESOURCE_TYPE|ALLOCATED)`
}}
# The daemon gives a pod what these annotations say, so a tenant who could write them could exceed any quota.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "hami-plugin.clusterMetadata" (dict "name" $name "root" $) | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # A write to the status can change annotations too, and those of a Binding are copied to the pod.
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/status, pods/binding, bindings]
  {{- with $admission.trustedUsers }}
  matchConditions:
    - name: not-trusted
      expression: {{ printf "!(request.userInfo.username in %s)" (toJson .) | quote }}
  {{- end }}
  variables:
    - name: before
      expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"
    - name: after
      expression: object.metadata.?annotations.orValue({})
    - name: changed
      expression: >-
        (variables.after.filter(key, !(key in variables.before) || variables.before[key] != variables.after[key])
        + variables.before.filter(key, !(key in variables.after))).filter(key,
        {{- range $i, $pattern := $patterns }}
        {{ if $i }}|| {{ end }}key.matches(r'^({{ $pattern }})$')
        {{- end }})
    - name: relabelled
      expression: >-
        object.metadata.?labels[?'hami.io/vgpu-node'].orValue('') !=
        (oldObject == null ? '' : oldObject.metadata.?labels[?'hami.io/vgpu-node'].orValue(''))
    # Asked for the whole cluster, because a tenant may have every right within one namespace.
    - name: isScheduler
      expression: authorizer.group('').resource('pods').subresource('binding').check('create').allowed()
    # Other releases of this chart and other vendors' plugins also record their progress on a pod that is bound.
    - name: isDevicePlugin
      expression: >-
        oldObject != null && has(oldObject.spec.nodeName) &&
        authorizer.group('').resource('nodes').name(oldObject.spec.nodeName).check('patch').allowed()
  validations:
    - expression: size(variables.changed) == 0 && !variables.relabelled || variables.isScheduler || variables.isDevicePlugin
      reason: Forbidden
      messageExpression: >-
        'only the scheduler may set, change or remove ' +
        (size(variables.changed) > 0 ? 'the annotation ' + string(variables.changed[0]) : 'the label hami.io/vgpu-node') +
        '. If this manifest was copied from a running pod, delete the assignment from it'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "hami-plugin.clusterMetadata" (dict "name" $name "root" $) | nindent 2 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
