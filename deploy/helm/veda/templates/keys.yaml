{{- if not .Values.existingSecret }}
{{- $kept := include "veda.kept" (list . "keys") | fromJson }}
{{- $data := dict }}
{{- $_ := set $data "VEDA_HMAC_KEY" ($kept.VEDA_HMAC_KEY | default (randAlphaNum 64 | b64enc)) }}
{{- $_ = set $data "VEDA_SIGNING_KEY" ($kept.VEDA_SIGNING_KEY | default (genPrivateKey "ed25519" | b64enc)) }}
{{- with .Values.databaseUrl }}
{{- $_ = set $data "VEDA_DATABASE_URL" (b64enc (trim .)) }}
{{- end }}
{{- range $name, $value := .Values.secrets }}
{{- $_ = set $data $name (b64enc $value) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "veda.metadata" (list . "keys") | nindent 2 }}
  annotations:
    # Without these keys, the ledger cannot be verified and checkpoints cannot be read.
    helm.sh/resource-policy: keep
data: {{- toYaml $data | nindent 2 }}
{{- if ne .Values.mode "gateway" }}
{{- range .Values.namespaces }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "veda.metadata" (list $ "keys" .) | nindent 2 }}
data: {{- toYaml $data | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
