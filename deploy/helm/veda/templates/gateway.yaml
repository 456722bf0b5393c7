{{- if eq .Values.mode "gateway" }}
{{- $it := list . "gateway" }}
{{- $account := "/var/run/secrets/kubernetes.io/serviceaccount" }}
{{- $subjects := list }}
{{- range .Values.namespaces }}
{{- $subjects = append $subjects (printf "system:serviceaccount:%s:*" .) }}
{{- end }}
{{- /* The policy, and what it takes to believe the cluster's tokens. The policy's own keys win. */}}
{{- $config := fromToml .Values.policy }}
{{- $issuer := dict "url" .Values.gateway.issuer "audience" "veda" "subjects" $subjects "jwks_url" "https://kubernetes.default.svc/openid/v1/jwks" }}
{{- $credential := dict "host" "kubernetes.default.svc" "bearer_file" (print $account "/token") }}
{{- $config = merge $config (dict "issuer" (dict "cluster" $issuer) "credential" (dict "cluster" $credential) "upstream" dict) }}
{{- $_ := set $config.upstream "ca" (append ($config.upstream.ca | default list) (print $account "/ca.crt")) }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "veda.metadata" $it | nindent 2 }}
data:
  veda.toml: {{ toToml $config | toJson }}
---
# It needs no role: every service account may read the cluster's public keys.
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "veda.metadata" $it | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "veda.metadata" $it | nindent 2 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  selector:
    matchLabels: {{- include "veda.selector" $it | nindent 6 }}
  template:
    metadata: {{- include "veda.fleetPodMetadata" $it | nindent 6 }}
    spec:
      {{- include "veda.pod" $it | nindent 6 }}
      serviceAccountName: {{ .Release.Name }}-gateway
      # 5 seconds to leave the Service, and up to 20 to drain.
      terminationGracePeriodSeconds: 40
      containers:
        - {{- include "veda.fleetContainer" $it | nindent 10 }}
          args: [serve, "--listen=0.0.0.0:3128", "--admin=0.0.0.0:3100", --shared-ca]
          ports:
            - { name: proxy, containerPort: 3128 }
            - { name: admin, containerPort: 3100 }
          lifecycle:
            preStop:
              sleep: { seconds: 5 }
      volumes: {{- include "veda.fleetVolumes" $it | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "veda.metadata" $it | nindent 2 }}
spec:
  selector: {{- include "veda.selector" $it | nindent 4 }}
  ports:
    - { name: proxy, port: 3128, targetPort: proxy }
---
{{ include "veda.disruptionBudget" $it }}
{{- range .Values.namespaces }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "veda.metadata" (list $ "egress" .) | nindent 2 }}
spec:
  podSelector:
    matchLabels: { veda-inject: "true" }
  policyTypes: [Egress]
  egress:
    - to:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: {{ $.Release.Namespace | quote }} }
          podSelector:
            matchLabels: {{- include "veda.selector" $it | nindent 14 }}
      ports:
        - { protocol: TCP, port: 3128 }
    {{- with $.Values.gateway.dns }}
    - to: {{ toJson . }}
      ports:
        - { protocol: UDP, port: 53 }
        - { protocol: TCP, port: 53 }
    {{- end }}
{{- end }}
{{- end }}
