{{- if ne (toString (.Values.admission | default dict).confinement) "false" }}
{{- $name := printf "%s.confinement" (include "hami-plugin.id" .) }}
# RBAC cannot limit a DaemonSet to its own node. A pod's token names the node, so a policy can.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "hami-plugin.clusterMetadata" (dict "name" $name "root" $) | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE, DELETE]
        resources: [nodes, nodes/status, pods, pods/status]
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices]
  {{- include "hami-plugin.isTheDaemon" . | nindent 2 }}
  variables:
    - name: ownNode
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    # A Node's name and a nodeName that is set never change, so the stored object decides where there is one.
    - name: target
      expression: "oldObject == null ? object : oldObject"
    - name: targetNode
      expression: >-
        request.resource.resource == 'nodes' ? variables.target.metadata.name : variables.target.spec.?nodeName.orValue('')
  validations:
    - expression: variables.ownNode != ''
      reason: Forbidden
      message: this token names no node; hami-plugin's ServiceAccount may write only with the token of one of its pods
    - expression: variables.targetNode == variables.ownNode
      reason: Forbidden
      messageExpression: >-
        'hami-plugin on ' + variables.ownNode + " may change only that Node, its pods and its ResourceSlices"
    - expression: request.resource.resource != 'pods' || request.operation != 'UPDATE' || object.spec == oldObject.spec
      reason: Forbidden
      message: hami-plugin may not change a pod's spec
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "hami-plugin.clusterMetadata" (dict "name" $name "root" $) | nindent 2 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
