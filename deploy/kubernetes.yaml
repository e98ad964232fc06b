# vLLM with a sidecar beside it. Build both images from the Dockerfile, and push them to your registry.
apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm}
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      securityContext: {runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000, runAsNonRoot: true}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      # As an init container that restarts, it starts before vLLM and flushes after it has stopped.
      initContainers:
        - name: radixkv
          image: radixkv:0.1.0
          restartPolicy: Always
          args:
            - sidecar
            - --listen=unix:/run/radixkv/kv.sock
            - --http=0.0.0.0:9400
            - --insecure
            - --host-size=32GiB
            - --disk-path=/var/lib/radixkv/kv
            - --disk-size=200GiB
            - --log-format=json
          env:
            - name: RADIXKV_SHARED
              valueFrom:
                secretKeyRef: {name: radixkv, key: shared-url, optional: true}
          ports: [{name: metrics, containerPort: 9400}]
          resources:
            requests: {cpu: "2", memory: 37Gi}
            limits: {memory: 37Gi}
          # It has no readiness probe, since vLLM serves without it.
          startupProbe:
            httpGet: {path: /health, port: 9400}
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /health, port: 9400}
            timeoutSeconds: 5
          volumeMounts:
            - {name: socket, mountPath: /run/radixkv}
            - {name: disk, mountPath: /var/lib/radixkv}
      containers:
        - name: vllm
          image: vllm-radixkv:0.1.0
          command: [vllm, serve]
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --kv-transfer-config
            - >-
              {"kv_connector": "RadixKVConnector", "kv_connector_module_path": "radixkv.engine_adapter.vllm",
              "kv_role": "kv_both", "kv_load_failure_policy": "recompute",
              "kv_connector_extra_config": {"store": "unix:/run/radixkv/kv.sock"}}
          ports: [{name: http, containerPort: 8000}]
          resources:
            limits: {nvidia.com/gpu: "1"}
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          volumeMounts:
            - {name: socket, mountPath: /run/radixkv}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: socket, emptyDir: {}}
        - {name: disk, emptyDir: {sizeLimit: 210Gi}}
        - {name: shm, emptyDir: {medium: Memory}}
