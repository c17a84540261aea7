# Replace <SSH Destination> (USER@HOST) and <SSH Port> before applying. Apply webhooks.yaml once this is ready.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: k8s-slurm-injector
  namespace: k8s-slurm-injector
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: k8s-slurm-injector
rules:
  # To publish a pod's job, and to stop a pod that has lost it.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch, delete]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # For the node labels.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, patch]
  # To learn which pod a shim is.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  # A namespace's own key, and no other Secret.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [k8s-slurm-injector-ssh]
    verbs: [list, watch]
  # Its UID tells this cluster's jobs from another's.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]
  # To keep a pod's job to the nodes that can mount its volumes.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [get]
  # For the caBundle and the selectors.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [k8s-slurm-injector-webhook]
    verbs: [list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: k8s-slurm-injector
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: k8s-slurm-injector }
subjects:
  - { kind: ServiceAccount, name: k8s-slurm-injector, namespace: k8s-slurm-injector }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: k8s-slurm-injector
  namespace: k8s-slurm-injector
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [k8s-slurm-injector-ssh-id-rsa]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [k8s-slurm-injector-state]
    verbs: [get, list, watch, update]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [k8s-slurm-injector]
    verbs: [get, update, patch]
  # RBAC cannot limit a creation by name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: k8s-slurm-injector
  namespace: k8s-slurm-injector
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: k8s-slurm-injector }
subjects:
  - { kind: ServiceAccount, name: k8s-slurm-injector, namespace: k8s-slurm-injector }
---
apiVersion: v1
kind: Service
metadata:
  name: k8s-slurm-injector
  namespace: k8s-slurm-injector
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
  namespace: k8s-slurm-injector
  labels: { app: k8s-slurm-injector }
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 100% }
  selector:
    matchLabels: { app: k8s-slurm-injector }
  template:
    metadata:
      labels: { app: k8s-slurm-injector }
    spec:
      serviceAccountName: k8s-slurm-injector
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: k8s-slurm-injector }
      containers:
        - name: k8s-slurm-injector
          image: k8s-slurm-injector/webhook:0.1.0
          args:
            - --webhook-ssh-destination=<SSH Destination>
            - --webhook-ssh-port=<SSH Port>
            - --shim-image=k8s-slurm-injector/shim:0.1.0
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
          resources:
            requests: { cpu: 100m, memory: 64Mi }
            limits: { memory: 512Mi }
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: k8s-slurm-injector
  namespace: k8s-slurm-injector
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: k8s-slurm-injector }
