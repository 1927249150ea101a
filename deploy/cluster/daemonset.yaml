# One daemon on each GPU node. Pods there share its socket, and others connect through HAProxy.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: convd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: convd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: convd
    spec:
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      automountServiceAccountToken: false
      # A stopping daemon gives its jobs 30 s.
      terminationGracePeriodSeconds: 45
      securityContext:
        # Lets both containers read their secrets.
        fsGroup: 7410
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        # The kubelet creates host directories owned by root.
        - name: chown-directories
          image: convd
          command: [chown, "7410:7410", /run/convd, /var/cache/convd]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: socket, mountPath: /run/convd}
            - {name: cache, mountPath: /var/cache/convd}
      containers:
        - name: convd
          image: convd
          args: [--config, /etc/convd/convd.conf]
          env:
            # NVIDIA's driver caches the kernels that it compiles from PTX.
            - {name: CUDA_CACHE_PATH, value: /var/cache/convd/cuda}
          resources:
            limits:
              # Set this to the number of GPUs in a node.
              nvidia.com/gpu: 1
          ports:
            - {name: metrics, containerPort: 9410}
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 2
            # A driver may first have to compile the kernels.
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 6
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 6
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/convd}
            - {name: cache, mountPath: /var/cache/convd}
            - {name: config, mountPath: /etc/convd, readOnly: true}
        - name: haproxy
          image: haproxy:2.6
          args: [-f, /usr/local/etc/haproxy/haproxy.cfg]
          ports:
            - {name: tls, containerPort: 7411}
          readinessProbe:
            tcpSocket: {port: tls}
          securityContext:
            # The image's user haproxy.
            runAsUser: 99
            runAsGroup: 99
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: haproxy-config, mountPath: /usr/local/etc/haproxy, readOnly: true}
            - {name: haproxy-sockets, mountPath: /run/haproxy}
            - {name: certificate, mountPath: /etc/haproxy, readOnly: true}
      volumes:
        - name: socket
          hostPath: {path: /run/convd, type: DirectoryOrCreate}
        - name: cache
          hostPath: {path: /var/cache/convd, type: DirectoryOrCreate}
        - name: config
          secret:
            secretName: convd-config
            # 0440: the daemon rejects a token file that is world-readable.
            defaultMode: 288
        - name: haproxy-config
          configMap: {name: convd-haproxy}
        - name: haproxy-sockets
          emptyDir: {}
        - name: certificate
          secret:
            secretName: convd-tls
            defaultMode: 288
            items:
              - {key: tls.crt, path: convd.pem}
              - {key: tls.key, path: convd.pem.key}
