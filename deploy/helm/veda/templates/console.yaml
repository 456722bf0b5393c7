{{- if include "veda.hasConsole" . }}
{{- $it := list . "console" }}
{{- $kept := include "veda.kept" $it | fromJson }}
{{- $operators := dict }}
{{- $tokens := dict }}
{{- range $name, $role := .Values.console.operators }}
{{- if $role }}
{{- $_ := set $operators $name (dict "role" $role "token_file" (print "/etc/veda-operators/" $name)) }}
{{- $_ = set $tokens $name (get $kept $name | default (randAlphaNum 48 | b64enc)) }}
{{- end }}
{{- end }}
{{- $config := merge (fromToml .Values.policy) (dict "operator" $operators) }}
{{- with .Values.console.url }}
{{- $config = merge $config (dict "console" (dict "url" .)) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "veda.metadata" $it | nindent 2 }}
data:
  veda.toml: {{ toToml $config | toJson }}
{{- if not .Values.console.existingSecret }}
---
# Apart from the keys, which are copied to the agents' namespaces.
apiVersion: v1
kind: Secret
metadata: {{- include "veda.metadata" $it | nindent 2 }}
data: {{ toJson $tokens }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "veda.metadata" $it | nindent 2 }}
spec:
  replicas: {{ .Values.console.replicas }}
  selector:
    matchLabels: {{- include "veda.selector" $it | nindent 6 }}
  template:
    metadata:
      {{- include "veda.fleetPodMetadata" $it | nindent 6 }}
        checksum/operators: {{ toJson $operators | sha256sum | quote }}
    spec:
      {{- include "veda.pod" $it | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - {{- include "veda.fleetContainer" $it | nindent 10 }}
            - { name: operators, mountPath: /etc/veda-operators, readOnly: true }
          args: [console, "--listen=0.0.0.0:3101", --no-link]
          ports:
            - { name: admin, containerPort: 3101 }
      volumes:
        {{- include "veda.fleetVolumes" $it | nindent 8 }}
        - name: operators
          secret:
            secretName: {{ .Values.console.existingSecret | default (print .Release.Name "-console") | quote }}
            defaultMode: 0440
---
apiVersion: v1
kind: Service
metadata: {{- include "veda.metadata" $it | nindent 2 }}
spec:
  selector: {{- include "veda.selector" $it | nindent 4 }}
  ports:
    - { name: http, port: 3101, targetPort: admin }
{{- end }}
