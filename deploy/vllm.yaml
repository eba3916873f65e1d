# A vLLM that drafts from the chart's release `drafter`, in the namespace `default`. Set its image and model.
# Its API has no key, and any Pod can reach that and its metrics.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  progressDeadlineSeconds: 1800
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vllm
        dspark-pool: drafter # the NetworkPolicy and the PodMonitor look for this
    spec:
      enableServiceLinks: false # a Service called vllm would set VLLM_PORT
      containers:
        - name: vllm
          image: REGISTRY/vllm-dspark:0.36.0
          command: [vllm, serve]
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --max-num-seqs=16
            - --speculative-config
            - >-
              {"method": "dspark_sidecar", "speculator_options":
              {"endpoint": "dns+tcp://drafter.default.svc.cluster.local.:5599",
              "startup_timeout": 600, "metrics": "0.0.0.0:9400"}}
          env:
            - {name: DSPARK_SERVER_KEY, value: /keys/server.key}
            - {name: DSPARK_CLIENT_KEY, value: /keys/engine.key_secret}
          ports:
            - {name: http, containerPort: 8000}
            - {name: dspark-metrics, containerPort: 9400}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: keys
          secret: {secretName: vllm-keys, defaultMode: 0400}
        - name: shm
          emptyDir: {medium: Memory}
