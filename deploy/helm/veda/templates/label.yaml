{{- /* Keeps the label true to its word: a pod has it if, and only if, it was injected. */}}
{{- $it := list . "label" "" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- include "veda.metadata" $it | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    # On an update, this matches if either the old pod or the new one has the label.
    objectSelector:
      matchLabels: { veda-inject: "true" }
    resourceRules:
      - { apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE, UPDATE] }
  variables:
    - name: isGoverned
      expression: 'request.namespace in {{ toJson .Values.namespaces }}'
  validations:
    - expression: >-
        oldObject == null || !variables.isGoverned ||
        object.metadata.?labels['veda-inject'] == oldObject.metadata.?labels['veda-inject']
      message: the label veda-inject is set when a pod is created, and cannot be changed
    {{- if .Values.refuseElsewhere }}
    - expression: oldObject != null || variables.isGoverned
      message: this pod is labelled veda-inject=true, but its namespace is not among veda's `namespaces`
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- include "veda.metadata" $it | nindent 2 }}
spec:
  policyName: {{ .Release.Name }}-label
  validationActions: [Deny]
