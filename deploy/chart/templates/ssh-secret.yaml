{{- with .Values.ssh }}
{{- if .privateKey }}
{{- if not (contains "PRIVATE KEY" .privateKey) }}
{{- fail "ssh.privateKey holds no private key: give the file with --set-file ssh.privateKey=FILE" }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .secretName }}
  namespace: {{ $.Release.Namespace }}
data:
  ssh-privatekey: {{ b64enc .privateKey }}
  {{- with .knownHosts }}
  known_hosts: {{ b64enc . }}
  {{- end }}
{{- else if .knownHosts }}
{{- fail (printf "ssh.knownHosts needs ssh.privateKey. In your own Secret %s, add the entry known_hosts" .secretName) }}
{{- end }}
{{- end }}
