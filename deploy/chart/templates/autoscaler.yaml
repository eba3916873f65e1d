{{- if .Values.autoscaling.enabled -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "dspark.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ .Release.Name | quote }}}
  minReplicas: {{ .Values.autoscaling.minReplicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  # Not the card's busy time: a small batch costs nearly as much as a larger one, so more replicas hardly lower it.
  metrics:
    - type: Pods
      pods:
        metric: {name: dspark_slots_used_percent}
        target: {type: AverageValue, averageValue: {{ .Values.autoscaling.slotsUsedPercent | quote }}}
    - type: Pods
      pods:
        metric: {name: dspark_shed_rounds_per_second}
        target: {type: AverageValue, averageValue: {{ .Values.autoscaling.shedRoundsPerSecond | quote }}}
  # A replica takes minutes to load, and its prefix cache goes with it.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 60
      policies: [{type: Pods, value: 1, periodSeconds: 180}]
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
{{- end }}
