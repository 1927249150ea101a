# kubectl apply -k deploy/cluster, once the two secrets in docs/cluster.md exist.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - daemonset.yaml
  - service.yaml
configMapGenerator:
  - name: convd-haproxy
    files:
      - haproxy.cfg
images:
  # Where you pushed the Containerfile's image.
  - name: convd
    newName: convd
    newTag: 0.1.0
