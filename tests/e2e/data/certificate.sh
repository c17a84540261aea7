#!/usr/bin/env bash
# certificate.sh NAMESPACE DIRECTORY: makes the Secret `given`, with the entries that cert-manager writes.
set -euo pipefail
cd "$2"
new=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1)
"${new[@]}" -subj /CN=site -keyout ca.key -out ca.crt
"${new[@]}" -subj /CN=webhook -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key \
  -addext basicConstraints=CA:FALSE -addext "subjectAltName=DNS:k8s-slurm-injector.$1.svc"
kubectl --namespace "$1" create secret generic given --from-file ca.crt --from-file tls.crt --from-file tls.key
