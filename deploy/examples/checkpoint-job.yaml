# A Job that saves its state when Slurm preempts it or its time runs out, and goes on from there in its next pod.
# It needs a claim named "checkpoints" that every node can mount. See docs/checkpoints.md.
apiVersion: batch/v1
kind: Job
metadata:
  name: resumable
spec:
  backoffLimit: 0
  # The next pod must not start before the last has saved.
  podReplacementPolicy: Failed
  # A stop by Slurm does not count against backoffLimit.
  podFailurePolicy:
    rules:
      - { action: Ignore, onPodConditions: [{ type: DisruptionTarget }] }
  template:
    metadata:
      labels: { k8s-slurm-injector/injection: enabled }
      annotations: { k8s-slurm-injector/time: 4h }
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      nodeSelector: { k8s-slurm-injector/slurm-agent: "true" }
      volumes:
        - { name: state, persistentVolumeClaim: { claimName: checkpoints } }
      containers:
        - name: main
          image: busybox:1
          resources: { limits: { nvidia.com/gpu: 1 } }
          volumeMounts: [{ name: state, mountPath: /state }]
          command:
            - sh
            - -c
            - |
              step=$(cat /state/step 2>/dev/null || echo 0)
              # The rename leaves the last checkpoint whole if this one is cut short. The exit code must not be 0.
              trap 'echo $step >/state/new && mv /state/new /state/step; echo "saved step $step"; exit 143' TERM
              echo "started at step $step"
              while [ $step -lt 20 ]; do
                sleep 1
                step=$((step + 1))
              done
              echo finished
