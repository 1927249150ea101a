# tls+tcp://convd.NAMESPACE.svc:7411, for clients on other nodes.
apiVersion: v1
kind: Service
metadata:
  name: convd
spec:
  selector:
    app.kubernetes.io/name: convd
  ports:
    - {name: tls, port: 7411, targetPort: tls}
  # A client's tensors reside in one daemon.
  sessionAffinity: ClientIP
  sessionAffinityConfig:
    clientIP:
      timeoutSeconds: 86400
