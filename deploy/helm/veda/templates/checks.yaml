{{- if not .Values.namespaces }}
{{- fail "list the namespaces to govern, as in --set 'namespaces={agents}'" }}
{{- end }}
{{- if has .Release.Namespace .Values.namespaces }}
{{- fail "`namespaces` lists the release's own; install veda in a namespace that agents cannot use" }}
{{- end }}
{{- if and (eq .Values.mode "gateway") (not (or .Values.databaseUrl .Values.existingSecret)) }}
{{- fail "gateway mode needs a database: set `databaseUrl` or `existingSecret`" }}
{{- end }}
{{- if and .Values.existingSecret (or .Values.databaseUrl .Values.secrets) }}
{{- fail "with `existingSecret`, put `databaseUrl` and `secrets` in that Secret" }}
{{- end }}
{{- if and .Values.blockDns (ne .Values.mode "redirect") }}
{{- fail "`blockDns` works only in redirect mode" }}
{{- end }}
{{- with (fromToml .Values.policy).Error }}
{{- fail (print "`policy` is not TOML: " .) }}
{{- end }}
