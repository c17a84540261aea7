# A sidecar, affinity, env and volumes of its own, a mesh that came first, and fields newer than our types.
metadata:
  name: furnished
  labels: { k8s-slurm-injector/injection: enabled }
  annotations: { traffic.sidecar.istio.io/excludeOutboundPorts: "5432" }
spec:
  fieldOfTheFuture: { a: 1 }
  terminationGracePeriodSeconds: 300
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions: [{ key: zone, operator: In, values: [a] }]
          - matchExpressions: [{ key: zone, operator: In, values: [b] }]
  initContainers:
    - { name: istio-init, args: [istio-iptables, -o, "5432"] }
    - { name: logs, restartPolicy: Always, anotherNewField: true }
  containers:
    - name: main
      env:
        - { name: NVIDIA_VISIBLE_DEVICES, value: all }
        - { name: OUTPUT, value: /out/$(SLURM_JOB_ID) }
      resources:
        requests: { cpu: 1500m, memory: 1Gi, nvidia.com/gpu: "2" }
        limits: { nvidia.com/gpu: "2" }
  volumes:
    - { name: out, emptyDir: {} }
