# What af555cb's examples leave out. record.sh applies it.
apiVersion: k8s-slurm-injector.io/v1alpha1
kind: PodRule
metadata: { name: marys }
spec:
  match:
    users: [mary]
    namespaceSelector:
      matchExpressions: [{ key: kubernetes.io/metadata.name, operator: In, values: [stored] }]
  labels: { class: marys }
---
apiVersion: k8s-slurm-injector.io/v1alpha1
kind: PodRule
metadata: { name: robots }
spec:
  match: { serviceAccounts: [stored/robot] }
  tolerations: [{ key: away, operator: Exists, effect: NoExecute, tolerationSeconds: 5 }]
  limits: { requireLimits: true }
---
apiVersion: k8s-slurm-injector.io/v1alpha1
kind: Account
metadata: { name: everything, namespace: k8s-slurm-injector }
spec:
  accountName: all_limits
  organization: science
  deletionPolicy: Orphan
  limits:
    { defaultQos: normal, qos: [normal], fairshare: 3, priority: 4, grpJobs: 5, grpSubmitJobs: 6, maxJobs: 7,
      maxSubmitJobs: 8, grpWall: 9h, maxWallPerJob: 1h, grpTRES: { cpu: 10 }, maxTRESPerJob: { cpu: 2 } }
---
apiVersion: k8s-slurm-injector.io/v1alpha1
kind: User
metadata: { name: everything, namespace: k8s-slurm-injector }
spec:
  userName: student2
  adminLevel: None
  defaultAccount: all_limits
  deletionPolicy: Delete
  associations: [{ account: all_limits }]
---
apiVersion: k8s-slurm-injector.io/v1alpha1
kind: MiniCluster
metadata: { name: done, namespace: stored }
spec:
  containers: [{ image: lab.local/busybox:1, launcher: true, command: "true" }]
---
# Its service account does not exist, so it gets no pods.
apiVersion: k8s-slurm-injector.io/v1alpha1
kind: MiniCluster
metadata: { name: everything, namespace: stored }
spec:
  size: 3
  minSize: 2
  tasks: 6
  deadlineSeconds: 600
  jobLabels: { team: physics }
  shareProcessNamespace: true
  network: { headlessName: mesh }
  flux: { mungeSecret: munge }
  pod:
    labels: { k8s-slurm-injector/partition: urgent }
    annotations: { k8s-slurm-injector/name: run-7 }
    nodeSelector: { rack: a }
    resources: { cpu: 2, memory: 1Gi }
    serviceAccountName: runner
    schedulerName: other
  containers:
    - image: exporter
      noWrapEntrypoint: true
      command: serve --title 'two words'
      volumes:
        scratch: { path: /scratch, readOnly: true }
    - name: app
      image: app
      runFlux: true
      command: lmp
      imagePullSecret: registry
      pullAlways: true
      workingDir: /work
      environment: { FLUX_SHELL_RC_PATH: /mine }
      secrets:
        TOKEN: { name: tokens, key: app }
      ports: [8080]
      resources:
        limits: { memory: 2Gi, nvidia.com/gpu: 1 }
      lifeCycle: { postStartExec: touch /up, preStopExec: rm /up }
      securityContext: { privileged: true, addCapabilities: [IPC_LOCK] }
      volumes:
        scratch: { path: /scratch }
        data: { path: /data, claimName: data }
        input: { path: /input, configMapName: input, items: { deck: in.lj } }
        keys: { path: /keys, secretName: keys }
        node: { path: /node, hostPath: /opt }
