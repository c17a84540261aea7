# For `promtool test rules`. Each case names all the alerts that fire, so the others are shown to be quiet.
rule_files: [../../../deploy/chart/monitoring/alerts.yaml]
tests:
  - name: a follower's old reading, one unready replica and a few errors are no fault
    interval: 1m
    input_series:
      - { series: 'slurm_injector_ready{instance="a"}', values: 1x40 }
      - { series: 'slurm_injector_ready{instance="b"}', values: 0x40 }
      - { series: 'slurm_injector_leader{instance="a"}', values: 1x40 }
      - { series: 'slurm_injector_leader{instance="b"}', values: 0x40 }
      - { series: 'slurm_injector_queue_read_timestamp_seconds{instance="a"}', values: 0+60x40 }
      - { series: 'slurm_injector_queue_read_timestamp_seconds{instance="b"}', values: 0x40 }
      - { series: 'slurm_injector_ssh_errors_total{kind="lost"}', values: 0+0.5x40 }
      - { series: 'slurm_injector_ssh_errors_total{kind="refused"}', values: 3x40 }
      - { series: 'slurm_injector_shim_calls_total{status="200"}', values: 0+20x40 }
      - { series: 'slurm_injector_shim_calls_total{status="503"}', values: 0+1x40 }
      - { series: 'slurm_injector_admission_duration_seconds_bucket{le="0.512"}', values: 0+9x40 }
      - { series: 'slurm_injector_admission_duration_seconds_bucket{le="+Inf"}', values: 0+9x40 }
      - { series: 'slurm_injector_revocations_total{reason="Preempted"}', values: 0+5x40 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 40m, exp_samples: [] }

  - name: replicas that are gone
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples: [{ labels: '{alertname="SlurmInjectorDown"}', value: 1 }]

  - name: replicas that are neither ready nor leading
    interval: 1m
    input_series:
      - { series: slurm_injector_ready, values: 0x10 }
      - { series: slurm_injector_leader, values: 0x10 }
    promql_expr_test:
      - { expr: *firing, eval_time: 4m, exp_samples: [] }
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - { labels: '{alertname="SlurmInjectorDown"}', value: 1 }
          - { labels: '{alertname="SlurmInjectorNoLeader"}', value: 1 }

  - name: a login host that is down
    interval: 1m
    input_series:
      - { series: slurm_injector_ready, values: 1x30 }
      - { series: slurm_injector_queue_read_timestamp_seconds, values: 0x30 }
      - { series: 'slurm_injector_ssh_errors_total{kind="unreachable"}', values: 0+10x30 }
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="SlurmInjectorQueueUnreadable"}', value: 1 }
          - { labels: '{alertname="SlurmInjectorSshUnsteady"}', value: 1 }

  - name: one changed host key
    interval: 1m
    input_series:
      - { series: slurm_injector_ready, values: 1x10 }
      - { series: 'slurm_injector_ssh_errors_total{kind="host_key"}', values: 0 1x9 }
    promql_expr_test:
      - { expr: *firing, eval_time: 5m, exp_samples: [{ labels: '{alertname="SlurmInjectorLoginRefused"}', value: 1 }] }

  - name: an overloaded webhook, and grants that are wasted
    interval: 1m
    input_series:
      - { series: slurm_injector_ready, values: 1x30 }
      - { series: 'slurm_injector_shim_calls_total{status="200"}', values: 0+10x30 }
      - { series: 'slurm_injector_shim_calls_total{status="429"}', values: 0+10x30 }
      - { series: 'slurm_injector_admission_duration_seconds_bucket{le="0.512"}', values: 0+9x30 }
      - { series: 'slurm_injector_admission_duration_seconds_bucket{le="2.048"}', values: 0+10x30 }
      - { series: 'slurm_injector_admission_duration_seconds_bucket{le="+Inf"}', values: 0+10x30 }
      - { series: 'slurm_injector_revocations_total{reason="Unplaceable"}', values: 0+1x30 }
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="SlurmInjectorShimsTurnedAway"}', value: 1 }
          - { labels: '{alertname="SlurmInjectorAdmissionSlow"}', value: 1 }
          - { labels: '{alertname="SlurmInjectorPodsUnplaceable"}', value: 1 }
