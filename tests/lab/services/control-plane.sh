# shellcheck shell=bash
# etcd, the API server, the controller manager and the scheduler. One key and one administrator serve them all.

KEY=/lab/pki/key.pem
AUTHORITY=/lab/pki/ca.crt
CERTIFICATE=/lab/pki/server.crt
CONTROLLER_FLAGS=(--kubeconfig /lab/admin.kubeconfig --leader-elect=false --kube-api-qps 500 --kube-api-burst 1000
  --bind-address 127.0.0.1 --tls-cert-file "$CERTIFICATE" --tls-private-key-file "$KEY")

configure_control_plane() {
  local token
  token=$(openssl rand -hex 16)
  mkdir -m 700 /lab/pki
  quietly openssl req -x509 -newkey rsa:2048 -nodes -days 365 -subj /CN=lab -keyout /lab/pki/ca.key -out $AUTHORITY
  # rustls takes no authority's certificate for a server's.
  quietly openssl req -x509 -newkey rsa:2048 -nodes -days 365 -subj /CN=head -keyout $KEY -out $CERTIFICATE \
    -CA $AUTHORITY -CAkey /lab/pki/ca.key -addext basicConstraints=CA:FALSE -addext \
    "subjectAltName=IP:${ADDRESS[head]},IP:127.0.0.1,IP:${SERVICE_RANGE%.*}.1,DNS:kubernetes.default.svc"
  echo "$token,admin,1,system:masters" >/lab/pki/tokens.csv
  install -m 600 /dev/stdin /lab/admin.kubeconfig <<CONF
apiVersion: v1
kind: Config
current-context: lab
contexts: [{ name: lab, context: { cluster: lab, user: admin } }]
users: [{ name: admin, user: { token: "$token" } }]
clusters:
  - name: lab
    cluster:
      server: https://${ADDRESS[head]}:6443
      certificate-authority-data: $(base64 -w 0 $AUTHORITY)
CONF
}

run_etcd() { exec etcd --data-dir /run/etcd; }
ready_etcd() { healthy 2379 /health; }

# Aggregator routing sends webhook calls straight to pod addresses, so admission does not depend on kube-proxy.
run_apiserver() {
  local more=()
  [[ ! -e /lab/apiserver.flags ]] || mapfile -t more </lab/apiserver.flags
  # It is the lab's busiest program, and this trades memory for a third as many collections of garbage.
  GOGC=300 exec kube-apiserver "${more[@]}" --etcd-servers http://127.0.0.1:2379 --advertise-address "${ADDRESS[head]}" \
    --tls-cert-file $CERTIFICATE --tls-private-key-file $KEY --token-auth-file /lab/pki/tokens.csv \
    --authorization-mode RBAC --service-cluster-ip-range "$SERVICE_RANGE" --enable-aggregator-routing \
    --service-account-issuer https://kubernetes.default.svc --service-account-key-file $KEY \
    --service-account-signing-key-file $KEY --kubelet-preferred-address-types InternalIP --allow-privileged
}
ready_apiserver() { listening 6443 && kubectl get --raw /readyz --request-timeout 2s; }

# Each controller acts as its own service account, as in a real cluster: PodRules tell them from users by that.
run_controllers() {
  exec kube-controller-manager "${CONTROLLER_FLAGS[@]}" --service-account-private-key-file $KEY \
    --root-ca-file $AUTHORITY --use-service-account-credentials
}
ready_controllers() { listening 10257 && kubectl get --raw /healthz --server https://127.0.0.1:10257; }

run_scheduler() { exec kube-scheduler "${CONTROLLER_FLAGS[@]}"; }
# Before 1.31 it has no /readyz.
ready_scheduler() { listening 10259 && kubectl get --raw /healthz --server https://127.0.0.1:10259; }

# Tests poll through this socket, since a kubectl for each look would take most of the machine.
run_apiproxy() { rm -f /lab/api.sock && exec kubectl proxy --unix-socket /lab/api.sock; }
ready_apiproxy() { [[ $(ss -Hlx src /lab/api.sock) ]]; }

cluster_takes_pods() {
  kubectl wait node "${NODES[@]}" --for condition=Ready --timeout 30s
  # A node keeps its not-ready taint a moment longer.
  [[ -z $(kubectl get nodes --output 'jsonpath={.items[*].spec.taints}') ]]
  kubectl get serviceaccount/default configmap/kube-root-ca.crt
}
