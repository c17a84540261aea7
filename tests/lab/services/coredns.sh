# shellcheck shell=bash
# Cluster DNS. The lab is the whole root zone, so any other name fails at once.

configure_coredns() {
  local host name
  {
    echo ". 5 IN SOA head. root.head. 1 60 60 60 5"
    for host in "${HOSTS[@]}"; do
      for name in "$host" ${ALIAS[$host]:-}; do echo "$name. 5 IN A ${ADDRESS[$host]}"; done
    done
  } >/lab/root.zone
  cat >/lab/Corefile <<CONF
cluster.local in-addr.arpa {
  errors
  ready 127.0.0.1:8181
  kubernetes cluster.local in-addr.arpa {
    kubeconfig /lab/admin.kubeconfig
  }
}
. {
  errors
  file /lab/root.zone
}
CONF
}

run_coredns() { exec coredns -conf /lab/Corefile; }
ready_coredns() { listening 53 && healthy 8181 /ready; }
