{{- if and .Values.keys.insecure (not .Values.networkPolicy.enabled) }}
{{- fail "keys.insecure needs networkPolicy.enabled, or every Pod of the cluster could use the drafter" }}
{{- end }}
{{- if and (hasPrefix "/models" .Values.checkpoint) (not .Values.volumes.models) }}
{{- fail "the checkpoint is under /models, so volumes.models must name a volume" }}
{{- end }}
{{- $host := ternary "[::]" "0.0.0.0" (eq .Values.ipv6 true) }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- if eq .Values.device "cuda" }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpuResource 1)) }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "dspark.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- else }}
  {{- /* Helm would otherwise remove the field, which drops a running pool to one. */}}
  {{- with lookup "apps/v1" "Deployment" .Release.Namespace .Release.Name }}
  replicas: {{ .spec.replicas }}
  {{- end }}
  {{- end }}
  minReadySeconds: {{ .Values.rollout.minReadySeconds }}
  progressDeadlineSeconds: {{ add .Values.loadSeconds .Values.rollout.minReadySeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ .Values.rollout.maxSurge }}
      maxUnavailable: {{ .Values.rollout.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "dspark.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "dspark.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      # Services' variables could be mistaken for the DSPARK_ options.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.graceSeconds 15 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: sidecar
          image: {{ required "set image to your build of deploy/Containerfile" .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args:
            - serve
            - {{ required "set checkpoint to a hub id, a folder under /models, or demo" .Values.checkpoint | quote }}
            - --device={{ .Values.device }}
            - --slots={{ int .Values.slots }}
            - --bind=tcp://{{ $host }}:5599
            - --metrics={{ $host }}:9599
            - --grace={{ int .Values.graceSeconds }}
            - --log-format={{ .Values.logFormat }}
            {{- if .Values.keys.insecure }}
            - --insecure
            {{- else }}
            - --key=/keys/server/server.key_secret
            - --allow=/keys/allowed
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with .Values.env }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: drafting, containerPort: 5599}
            - {name: metrics, containerPort: 9599}
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div .Values.loadSeconds 2 }}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          resources:
            {{- toYaml $resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.volumes.models }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
            {{- if not .Values.keys.insecure }}
            - {name: server-key, mountPath: /keys/server, readOnly: true}
            # The whole Secret, since a subPath would never be updated.
            - {name: allowed-keys, mountPath: /keys/allowed, readOnly: true}
            {{- end }}
      volumes:
        - name: cache
          {{- .Values.volumes.cache | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        - name: tmp
          emptyDir: {}
        {{- with deepCopy (.Values.volumes.models | default dict) }}
        {{- /* Only this keeps fsGroup from changing the files' group and mode. */}}
        {{- with .persistentVolumeClaim }}{{ $_ := set . "readOnly" true }}{{ end }}
        - name: models
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- if not .Values.keys.insecure }}
        - name: server-key
          secret:
            secretName: {{ include "dspark.serverSecret" . | quote }}
            defaultMode: 0440
            items: [{key: server.key_secret, path: server.key_secret}]
        - name: allowed-keys
          secret:
            secretName: {{ include "dspark.allowedSecret" . | quote }}
            defaultMode: 0440
        {{- end }}
      affinity:
        {{- if .Values.affinity }}
        {{- toYaml .Values.affinity | nindent 8 }}
        {{- else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "dspark.selector" . | nindent 20 }}
        {{- end }}
      {{- range $name := list "imagePullSecrets" "runtimeClassName" "priorityClassName" "nodeSelector" "tolerations" }}
      {{- with get $.Values $name }}
      {{- dict $name . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
