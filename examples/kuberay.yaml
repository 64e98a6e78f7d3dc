# The service on KubeRay: the server runs beside the head, and workers scale from zero.
#
# Build lumora-ray from a rayproject/ray image: add gcc, and `pip install ".[ray]"`. Then:
#   kubectl create secret generic lumora --from-literal=admin-key=KEY
#   kubectl apply -f kuberay.yaml
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: lumora
spec:
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 120
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # No replica runs here.
      disable-usage-stats: "true"
    template:
      metadata:
        labels: { app: lumora }
      spec:
        securityContext: { fsGroup: 100 } # The group of the image's user.
        containers:
          - name: ray-head
            image: lumora-ray
            # KubeRay puts this in a shell line before `ray start`, so it waits in the background.
            args:
              - >-
                (until ray status >/dev/null 2>&1; do sleep 2; done;
                while true; do lumora serve --ray auto --host 0.0.0.0 --port 8100 --data /data
                --threads 4 --max-replicas 16 --deadline 600; sleep 2; done) & true
            env:
              - name: LUMORA_ADMIN_KEY
                valueFrom:
                  secretKeyRef: { name: lumora, key: admin-key }
            resources:
              limits: { cpu: 2, memory: 16Gi }
            volumeMounts:
              - { name: data, mountPath: /data }
        volumes:
          - name: data
            persistentVolumeClaim: { claimName: lumora }
  workerGroupSpecs:
    - groupName: replicas
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-worker
              image: lumora-ray
              resources:
                limits: { cpu: 8, memory: 32Gi }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: lumora
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 100Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: lumora
spec:
  selector: { app: lumora }
  ports:
    - { port: 80, targetPort: 8100 }
