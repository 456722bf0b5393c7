{{- if ne .Values.mode "gateway" }}
{{- range .Values.namespaces }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "veda.metadata" (list $ "policy" .) | nindent 2 }}
data:
  veda.toml: {{ $.Values.policy | toJson }}
{{- end }}
{{- end }}
