{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $ssh := list (int $.Values.ssh.port) }}
{{- range splitList "," $.Values.ssh.destination }}
{{- /* A bare IPv6 address also ends in a colon and digits. */}}
{{- if regexMatch `^([^:]*|.*\]):[0-9]+$` (trim .) }}{{ $ssh = splitList ":" (trim .) | last | int | append $ssh }}{{ end }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: k8s-slurm-injector
  namespace: {{ $.Release.Namespace }}
spec:
  podSelector:
    matchLabels: { app: k8s-slurm-injector }
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{ port: 8080 }]
      from: {{ toJson .admissionFrom }}
    # Shims call from any namespace, and from a node's address if their pod has hostNetwork.
    - ports: [{ port: 8444 }]
    - ports: [{ port: 8081 }]
      from: {{ toJson .metricsFrom }}
  egress:
    - ports:
        {{- range uniq $ssh }}
        - port: {{ . }}
        {{- end }}
      to: {{ toJson .sshTo }}
    - ports:
        {{- range .apiServerPorts }}
        - port: {{ . }}
        {{- end }}
    # OpenShift's DNS pods listen on 5353.
    - ports: [{ port: 53, protocol: UDP }, { port: 53 }, { port: 5353, protocol: UDP }, { port: 5353 }]
{{- end }}
{{- end }}
