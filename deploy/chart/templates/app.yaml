apiVersion: v1
kind: Service
metadata:
  name: k8s-slurm-injector
  namespace: {{ .Release.Namespace }}
  labels: { app: k8s-slurm-injector }
spec:
  selector: { app: k8s-slurm-injector }
  ports:
    - { name: admission, port: 443, targetPort: admission }
    - { name: shims, port: 8444, targetPort: shims }
    - { name: metrics, port: 8081, targetPort: metrics }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: k8s-slurm-injector
  namespace: {{ .Release.Namespace }}
  labels: { app: k8s-slurm-injector }
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 100% }
  selector:
    matchLabels: { app: k8s-slurm-injector }
  template:
    metadata:
      labels: { app: k8s-slurm-injector }
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: k8s-slurm-injector
      {{- include "injector.placement" . }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: k8s-slurm-injector }
      containers:
        - name: k8s-slurm-injector
          image: {{ .Values.image.registry }}/webhook:{{ include "injector.tag" . }}
          args:
            - {{ required "give the login host: --set ssh.destination=USER@HOST" .Values.ssh.destination | print "--webhook-ssh-destination=" | toYaml }}
            - --webhook-ssh-port={{ .Values.ssh.port }}
            - --shim-image={{ .Values.image.registry }}/shim:{{ include "injector.tag" . }}
            {{- if ne .Values.ssh.secretName "k8s-slurm-injector-ssh-id-rsa" }}
            - --ssh-secret={{ .Values.ssh.secretName }}
            {{- end }}
            {{- if .Values.ssh.enroll }}
            - --enroll
            {{- end }}
            {{- if .Values.fluxOperatorApi }}
            - --flux-operator-api
            {{- end }}
            {{- if include "injector.tlsSecret" . }}
            - --tls-cert-file-path=/tls/tls.crt
            - --tls-key-file-path=/tls/tls.key
            {{- end }}
          {{- with include "injector.settings" . }}
          env:
            {{- trim . | nindent 12 }}
          {{- end }}
          envFrom:
            - configMapRef: { name: k8s-slurm-injector-settings, optional: true }
          ports:
            - { name: admission, containerPort: 8080 }
            - { name: shims, containerPort: 8444 }
            - { name: metrics, containerPort: 8081 }
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 5
          {{- include "injector.confinement" . | nindent 10 }}
      {{- with include "injector.tlsSecret" . }}
          volumeMounts:
            - { name: tls, mountPath: /tls, readOnly: true }
      volumes:
        - name: tls
          secret: { secretName: {{ . }} }
      {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: k8s-slurm-injector
  namespace: {{ .Release.Namespace }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: k8s-slurm-injector }
