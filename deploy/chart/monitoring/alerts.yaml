groups:
  - name: k8s-slurm-injector
    rules:
      - alert: SlurmInjectorDown
        expr: absent(slurm_injector_ready == 1)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No replica of the Slurm injector is ready.
          description: Labelled pods are refused, and running pods go on. The webhook's log says what it waits for.
      - alert: SlurmInjectorNoLeader
        expr: max(slurm_injector_leader) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No replica of the Slurm injector leads.
          description: No pod gets its grant. Check that the webhook can write the Lease k8s-slurm-injector.
      - alert: SlurmInjectorQueueUnreadable
        expr: time() - max(slurm_injector_queue_read_timestamp_seconds) > 180
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The Slurm injector cannot read Slurm's queue.
          description: New pods wait, and running pods go on. Check the login host and slurmctld.
      - alert: SlurmInjectorLoginRefused
        expr: sum by (kind) (increase(slurm_injector_ssh_errors_total{kind=~"host_key|refused|bad_key"}[10m])) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The Slurm injector's SSH login fails: {{ $labels.kind }}."
          description: A host key has changed, or an account does not take our key. The webhook's log names which.
      - alert: SlurmInjectorSshUnsteady
        expr: sum(increase(slurm_injector_ssh_errors_total{kind=~"unreachable|lost"}[10m])) > 10
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The Slurm injector keeps losing the login host.
          description: Pods start late. Check the network, and MaxStartups of sshd.
      - alert: SlurmInjectorShimsTurnedAway
        expr: >-
          sum(rate(slurm_injector_shim_calls_total{status=~"429|503|dropped"}[10m]))
          / sum(rate(slurm_injector_shim_calls_total[10m])) > 0.25
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The Slurm injector turns away more than a quarter of the shims' calls.
          description: Pods may wait for their SSH certificate. The log of a waiting pod's slurm-shim gives the cause.
      - alert: SlurmInjectorAdmissionSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(slurm_injector_admission_duration_seconds_bucket[10m]))) > 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The Slurm injector takes more than a second over some reviews.
          description: After 10 s the API server refuses the pod. Give the webhook more CPU or more replicas.
      - alert: SlurmInjectorPodsUnplaceable
        expr: sum(increase(slurm_injector_revocations_total{reason="Unplaceable"}[30m])) > 3
        labels: { severity: warning }
        annotations:
          summary: Kubernetes keeps failing to place pods on the nodes that Slurm grants.
          description: Those grants are wasted. The SlurmUnplaceable Events of the pods say why.
