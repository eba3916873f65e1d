# Headless, so that its name lists the ready replicas. A request's window lives in one of them, so the client
# must choose, and no proxy may.
apiVersion: v1
kind: Service
metadata:
  {{- include "dspark.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "dspark.selector" . | nindent 4 }}
  ports:
    - {name: drafting, port: 5599, targetPort: drafting, appProtocol: tcp}
