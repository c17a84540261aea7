{{- with .Values.agent }}
{{- if .enabled }}
{{- $_ := required "agent.kubeletDir is missing: in place of --reuse-values, use --reset-then-reuse-values" .kubeletDir }}
# For the webhook. It asks each agent what it can do, and finds by a dry run whether the namespace allows the agent's pod.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: k8s-slurm-injector-agent
  namespace: {{ $.Release.Namespace }}
rules:
  - apiGroups: [""]
    resources: [pods/proxy]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: k8s-slurm-injector-agent
  namespace: {{ $.Release.Namespace }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: k8s-slurm-injector-agent }
subjects:
  - { kind: ServiceAccount, name: k8s-slurm-injector, namespace: {{ $.Release.Namespace }} }
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: k8s-slurm-injector-agent
  namespace: {{ $.Release.Namespace }}
  labels: { app: k8s-slurm-injector-agent }
spec:
  selector:
    matchLabels: { app: k8s-slurm-injector-agent }
  template:
    metadata:
      labels: { app: k8s-slurm-injector-agent }
    spec:
      # It needs no right in the API server.
      automountServiceAccountToken: false
      enableServiceLinks: false
      hostPID: true
      priorityClassName: {{ quote .priorityClassName }}
      tolerations: {{ toJson .tolerations }}
      {{- with .nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with $.Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ . }}
        {{- end }}
      {{- end }}
      # Only the nodes that Slurm knows. The webhook marks those where this pod could not start, so that no rollout waits.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - { key: k8s-slurm-injector/slurm-num-cpus, operator: Exists }
                  - { key: k8s-slurm-injector/slurm-agent-blocked, operator: DoesNotExist }
      containers:
        - name: slurm-agent
          image: {{ $.Values.image.registry }}/agent:{{ include "injector.tag" $ }}
          args:
            {{- with .cdiKinds }}
            - --cdi-kinds={{ join "," . }}
            {{- end }}
            - --reserve-job-cores={{ .reserveJobCores }}
          {{- if include "injector.names" $ }}
          env: [{ name: SLURM_INJECTOR_METRICS_NAMES, value: "true" }]
          {{- end }}
          ports:
            - { name: metrics, containerPort: 8081 }
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 3
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /status, port: metrics }
            timeoutSeconds: 5
          resources:
            {{- toYaml .resources | nindent 12 }}
          # It signals any pod's processes, writes their cgroups, and must be in the node's cgroup namespace.
          securityContext: { privileged: true, readOnlyRootFilesystem: true, runAsUser: 0 }
          volumeMounts:
            - { name: key, mountPath: /key, readOnly: true }
            - { name: nri, mountPath: /var/run/nri, readOnly: true }
            - { name: cgroups, mountPath: /host/cgroup }
            # The kubelet mounts each pod's volumes later.
            - { name: pods, mountPath: /var/lib/kubelet/pods, mountPropagation: HostToContainer }
            - { name: cdi, mountPath: /etc/cdi, readOnly: true }
            - { name: generated-cdi, mountPath: /var/run/cdi, readOnly: true }
      volumes:
        # The webhook writes it once it sees this pod.
        - { name: key, configMap: { name: k8s-slurm-injector-agent } }
        - { name: nri, hostPath: { path: {{ .nriDir }}, type: DirectoryOrCreate } }
        - { name: cgroups, hostPath: { path: /sys/fs/cgroup, type: Directory } }
        # If the kubelet's is elsewhere, the agent starts and says so.
        - { name: pods, hostPath: { path: {{ .kubeletDir }}/pods, type: DirectoryOrCreate } }
        - { name: cdi, hostPath: { path: /etc/cdi, type: DirectoryOrCreate } }
        - { name: generated-cdi, hostPath: { path: /var/run/cdi, type: DirectoryOrCreate } }
{{- end }}
{{- end }}
