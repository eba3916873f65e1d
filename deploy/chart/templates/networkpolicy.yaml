{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "dspark.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "dspark.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 5599, protocol: TCP}]
      from:
        - podSelector:
            matchLabels:
              {{- include "dspark.engineSelector" . | nindent 14 }}
        {{- with .Values.networkPolicy.engines }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- /* A rule with no peers would admit everyone. */}}
    {{- with .Values.networkPolicy.scrapers }}
    - ports: [{port: 9599, protocol: TCP}]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
