{{- define "veda.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "veda.secret" -}}
{{ .Values.existingSecret | default (print .Release.Name "-keys") }}
{{- end }}

{{- define "veda.hasConsole" -}}
{{ if and .Values.console.enabled (or .Values.databaseUrl .Values.existingSecret) }}true{{ end }}
{{- end }}

{{/* From here on, each takes a list: the root context, then a component's name. */}}

{{- define "veda.selector" -}}
app.kubernetes.io/name: veda
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{/* A third item is the namespace, if it is not the release's; "" is none. */}}
{{- define "veda.metadata" -}}
{{- $ := first . -}}
name: {{ $.Release.Name }}-{{ index . 1 }}
{{- with index (append . $.Release.Namespace) 2 }}
namespace: {{ . | quote }}
{{- end }}
labels:
  {{- include "veda.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{/* What the component's Secret holds in the cluster now, so that an upgrade keeps it. */}}
{{- define "veda.kept" -}}
{{- $ := first . -}}
{{ (lookup "v1" "Secret" $.Release.Namespace (print $.Release.Name "-" (index . 1))).data | default dict | toJson }}
{{- end }}

{{- define "veda.pod" -}}
{{- $ := first . -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 61337
  runAsGroup: 61337
  fsGroup: 61337
  seccompProfile: { type: RuntimeDefault }
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "veda.selector" . | nindent 8 }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- with $.Values.nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with $.Values.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "veda.container" -}}
{{- $ := first . -}}
name: {{ index . 1 }}
image: {{ include "veda.image" $ | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
resources: {{ toJson (get $.Values (index . 1)).resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end }}

{{/* For the gateway and the console, whose state is in the database. Ends with a list of mounts. */}}
{{- define "veda.fleetContainer" -}}
{{- $ := first . -}}
{{ include "veda.container" . }}
envFrom:
  - secretRef: { name: {{ include "veda.secret" $ | quote }} }
env:
  - { name: VEDA_HOME, value: /var/lib/veda/home }
  - { name: VEDA_HOME_IS_EPHEMERAL, value: "true" }
  - { name: VEDA_CONFIG, value: /etc/veda/veda.toml }
  - { name: VEDA_RUNTIME_MODE, value: production }
  # Named, so that the pod does not start without it.
  - name: VEDA_DATABASE_URL
    valueFrom:
      secretKeyRef: { name: {{ include "veda.secret" $ | quote }}, key: VEDA_DATABASE_URL }
startupProbe:
  httpGet: { path: /health, port: admin }
  periodSeconds: 1
  failureThreshold: 120
readinessProbe:
  httpGet: { path: /ready, port: admin }
  periodSeconds: 5
livenessProbe:
  httpGet: { path: /health, port: admin }
volumeMounts:
  - { name: home, mountPath: /var/lib/veda }
  - { name: tmp, mountPath: /tmp }
  - { name: config, mountPath: /etc/veda, readOnly: true }
  - { name: secret, mountPath: /etc/veda-secret, readOnly: true }
{{- end }}

{{- define "veda.fleetVolumes" -}}
{{- $ := first . -}}
- { name: home, emptyDir: {} }
- { name: tmp, emptyDir: {} }
- name: config
  configMap: { name: {{ $.Release.Name }}-{{ index . 1 }} }
- name: secret
  secret: { secretName: {{ include "veda.secret" $ | quote }}, defaultMode: 0440 }
{{- end }}

{{/* Variables are read once, so a change to them must restart the pod. */}}
{{- define "veda.fleetPodMetadata" -}}
{{- $ := first . -}}
labels: {{- include "veda.selector" . | nindent 2 }}
annotations:
  checksum/secrets: {{ list $.Values.databaseUrl $.Values.secrets | toJson | sha256sum | quote }}
{{- end }}

{{- define "veda.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "veda.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "veda.selector" . | nindent 6 }}
{{- end }}
