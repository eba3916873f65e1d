{{- if .Values.monitoring.podMonitors }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "dspark.monitoringLabels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "dspark.selector" . | nindent 6 }}
  podMetricsEndpoints: [{port: metrics, interval: 15s}]
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-engines
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "dspark.monitoringLabels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "dspark.engineSelector" . | nindent 6 }}
  podMetricsEndpoints: [{port: dspark-metrics, interval: 15s}]
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "dspark.monitoringLabels" . | nindent 4 }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "dspark.monitoringLabels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  dspark.json: |
    {{- .Files.Get "monitoring/dashboard.json" | nindent 4 }}
{{- end }}
