{{- $level := (.Values.env | default dict).HAMI_PLUGIN_REPAIR | default .Values.repair | default "report" | lower }}
{{- if ne $level "report" }}
{{- $name := printf "%s-repair" .Release.Name }}
{{- $namespace := (.Values.env | default dict).HAMI_PLUGIN_REPAIR_NAMESPACE | default .Release.Namespace }}
{{- $leases := list }}
{{- range until ((.Values.env | default dict).HAMI_PLUGIN_REPAIR_LIMIT | default .Values.repairLimit | default 3 | int) }}
{{- $leases = append $leases (printf "hami-plugin-repair-%d" .) }}
{{- end }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" .Release.Name "namespace" .Release.Namespace) }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
rules:
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects: {{ toJson $subjects }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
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
  name: {{ $name }}
  namespace: {{ $namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: {{ toJson $subjects }}
{{- if ne (toString (.Values.admission | default dict).confinement) "false" }}
{{- $policy := printf "%s.%s" .Release.Name .Release.Namespace }}
{{- $isDaemon := printf "request.userInfo.username == 'system:serviceaccount:%s:%s'" .Release.Namespace .Release.Name }}
{{- $ownNode := "request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')" }}
---
# An Eviction does not name the pod's node, so the policy takes the pods of the request's namespace as its parameters.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $policy }}.evictions
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: Pod}
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods/eviction]
  matchConditions:
    - name: is-the-daemon
      expression: {{ $isDaemon }}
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
  name: {{ $policy }}.evictions
spec:
  policyName: {{ $policy }}.evictions
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $policy }}.leases
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ $namespace | quote }}}
    resourceRules:
      - apiGroups: [coordination.k8s.io]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [leases]
  matchConditions:
    - name: is-the-daemon
      expression: {{ $isDaemon }}
  variables:
    - name: ownNode
      expression: {{ $ownNode }}
    # The one who takes the Lease, or else the one who gives it back.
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
  name: {{ $policy }}.leases
spec:
  policyName: {{ $policy }}.leases
  validationActions: [Deny]
{{- end }}
{{- end }}
