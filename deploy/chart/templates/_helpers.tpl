{{- define "dspark.selector" -}}
app.kubernetes.io/name: dspark
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "dspark.labels" -}}
{{ include "dspark.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "dspark.metadata" -}}
name: {{ .Release.Name | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "dspark.labels" . | nindent 2 }}
{{- end }}

{{- define "dspark.monitoringLabels" -}}
{{ merge (include "dspark.labels" . | fromYaml) .Values.monitoring.labels | toYaml }}
{{- end }}

{{- define "dspark.engineSelector" -}}
dspark-pool: {{ .Release.Name | quote }}
{{- end }}

{{- define "dspark.serverSecret" -}}
{{ .Values.keys.server | default (printf "%s-server-key" .Release.Name) }}
{{- end }}

{{- define "dspark.allowedSecret" -}}
{{ .Values.keys.allowed | default (printf "%s-allowed-keys" .Release.Name) }}
{{- end }}
