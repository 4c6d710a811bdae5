{{- if ne (include "hami-plugin.repairLevel" .) "report" }}
{{- $env := .Values.env | default dict }}
{{- $leases := list }}
{{- range until ($env.HAMI_PLUGIN_REPAIR_LIMIT | default .Values.repairLimit | default 3 | int) }}
{{- $leases = append $leases (printf "hami-plugin-repair-%d" .) }}
{{- end }}
{{- if ne (toString (.Values.rbac | default dict).create) "false" }}
{{- $name := printf "%s:%s:repair" (include "hami-plugin.fullname" .) .Release.Namespace }}
{{- $namespace := $env.HAMI_PLUGIN_REPAIR_NAMESPACE | default .Release.Namespace }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "hami-plugin.clusterMetadata" (dict "name" $name "root" $) | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "hami-plugin.clusterMetadata" (dict "name" $name "root" $) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name | quote }}}
{{ include "hami-plugin.subjects" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "hami-plugin.clusterMetadata" (dict "name" $name "root" $) | nindent 2 }}
  namespace: {{ $namespace | quote }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: {{ toJson $leases }}
    verbs: [get, patch]
  # RBAC cannot limit `create` by name. The policy below does.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "hami-plugin.clusterMetadata" (dict "name" $name "root" $) | nindent 2 }}
  namespace: {{ $namespace | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name | quote }}}
{{ include "hami-plugin.subjects" . }}
{{- end }}
{{- if ne (toString (.Values.admission | default dict).confinement) "false" }}
{{- $policy := include "hami-plugin.id" . }}
{{- $ownNode := "request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')" }}
---
# An Eviction does not name the pod's node, so the policy takes the pods of the request's namespace as its parameters.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "hami-plugin.clusterMetadata" (dict "name" (print $policy ".evictions") "root" $) | nindent 2 }}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: Pod}
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods/eviction]
  {{- include "hami-plugin.isTheDaemon" . | nindent 2 }}
  variables:
    - name: ownNode
      expression: {{ $ownNode }}
  validations:
    - expression: >-
        params.metadata.name != request.name ||
        (variables.ownNode != '' && params.spec.?nodeName.orValue('') == variables.ownNode)
      reason: Forbidden
      message: hami-plugin may evict only the pods of its own node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "hami-plugin.clusterMetadata" (dict "name" (print $policy ".evictions") "root" $) | nindent 2 }}
spec:
  policyName: {{ $policy }}.evictions
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "hami-plugin.clusterMetadata" (dict "name" (print $policy ".leases") "root" $) | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    # The kubelets' heartbeats are most of a cluster's Lease writes, and the daemon has no rights among them.
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-node-lease]}
    resourceRules:
      - apiGroups: [coordination.k8s.io]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [leases]
  {{- include "hami-plugin.isTheDaemon" . | nindent 2 }}
  variables:
    - name: ownNode
      expression: {{ $ownNode }}
    # The holder who takes the Lease or, when it is released, the holder who had it.
    - name: holder
      expression: >-
        object.spec.?holderIdentity.orValue(oldObject == null ? '' : oldObject.spec.?holderIdentity.orValue(''))
  validations:
    - expression: >-
        object.metadata.name in {{ toJson $leases }} && variables.holder.startsWith(variables.ownNode + '/')
      reason: Forbidden
      message: hami-plugin may write only its repair Leases, and only for its own node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "hami-plugin.clusterMetadata" (dict "name" (print $policy ".leases") "root" $) | nindent 2 }}
spec:
  policyName: {{ $policy }}.leases
  validationActions: [Deny]
{{- end }}
{{- end }}
