{{- with .Values.tls.certManager }}
{{- if .enabled }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: k8s-slurm-injector
  namespace: {{ $.Release.Namespace }}
spec:
  secretName: {{ include "injector.tlsSecret" $ }}
  dnsNames: [k8s-slurm-injector.{{ $.Release.Namespace }}.svc]
  privateKey: { algorithm: ECDSA, encoding: PKCS8 }
  issuerRef: {{ .issuerRef | default (dict "name" "k8s-slurm-injector") | toJson }}
{{- if not .issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: k8s-slurm-injector
  namespace: {{ $.Release.Namespace }}
spec:
  ca: { secretName: k8s-slurm-injector-authority }
---
# The authority outlasts the certificates, so that the caBundle suits every replica while they renew.
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: k8s-slurm-injector-authority
  namespace: {{ $.Release.Namespace }}
spec:
  isCA: true
  commonName: k8s-slurm-injector-authority
  secretName: k8s-slurm-injector-authority
  duration: 87600h
  privateKey: { algorithm: ECDSA, rotationPolicy: Never }
  issuerRef: { name: k8s-slurm-injector-self-signed }
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: k8s-slurm-injector-self-signed
  namespace: {{ $.Release.Namespace }}
spec:
  selfSigned: {}
{{- end }}
{{- end }}
{{- end }}
