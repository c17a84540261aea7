# shellcheck shell=bash
# kube-proxy. The zeros keep it away from the machine's conntrack settings.

run_proxy() {
  exec kube-proxy --kubeconfig /lab/admin.kubeconfig --cluster-cidr "$POD_RANGE" --oom-score-adj 0 \
    --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0
}

ready_proxy() { healthy 10256 /livez; }
