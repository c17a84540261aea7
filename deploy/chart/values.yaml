ssh:
  # USER@HOST of the login host. Required. Name more hosts with commas, as HOST or HOST:PORT, for failover.
  destination: ""
  port: 22
  # The Secret with the key. The chart makes it if privateKey is given; otherwise you do.
  secretName: k8s-slurm-injector-ssh-id-rsa
  # Give these two with --set-file. Without knownHosts, each host's key is pinned on first use.
  privateKey: ""
  knownHosts: ""
  # Lets the webhook add the cert-authority line to the account's authorized_keys.
  enroll: false

image:
  # The REGISTRY of `make images`. The images are REGISTRY/webhook, REGISTRY/shim and REGISTRY/agent.
  registry: k8s-slurm-injector
  # By default the chart's appVersion.
  tag: ""
  # Names of Secrets, for the webhook and the agent. The shim is pulled with the credentials of the pod that it joins.
  pullSecrets: []

# Any other flag of the webhook, without its dashes, such as {slurm-bin-dir: /opt/slurm/bin, log-format: json}.
settings: {}

# Keeps every pod that is not under Slurm off the nodes that Slurm knows, by a taint: see docs/rules.md. First mend what
# `kubectl slurm doctor` lists under `guard`.
guard:
  enabled: false

# Also serves the Flux Operator's MiniClusters: see docs/minicluster.md.
fluxOperatorApi: false

replicas: 2
resources:
  requests: { cpu: 100m, memory: 64Mi }
  limits: { memory: 512Mi }
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podAnnotations: {}

# The node agent: see docs/agent.md. It runs on the nodes that Slurm knows, and is privileged.
agent:
  # Without it, those nodes' kubelets need volumeStatsAggPeriod at 5s or less.
  enabled: true
  # Keeps the pods that have no job off the cores that jobs hold.
  reserveJobCores: false
  # The kubelet's --root-dir, and the directory of the runtime's nri.sock.
  kubeletDir: /var/lib/kubelet
  nriDir: /var/run/nri
  # The CDI kinds under which to look for a GPU, in order. By default NVIDIA's and AMD's.
  cdiKinds: []
  nodeSelector: {}
  tolerations: [{ operator: Exists }]
  priorityClassName: system-node-critical
  resources:
    requests: { cpu: 50m, memory: 32Mi }
    limits: { memory: 128Mi }

# The certificate that the API server sees. By default the webhook makes and renews its own.
tls:
  # A Secret of yours with tls.crt, tls.key and ca.crt.
  secretName: ""
  certManager:
    enabled: false
    # An issuer that fills in ca.crt, such as {kind: ClusterIssuer, name: site}. By default the chart makes one.
    issuerRef: {}

monitoring:
  # Names pods and namespaces in the metrics, which any pod can read. serviceMonitor turns it on too.
  names: false
  # These two need the Prometheus Operator. With the agent, the first also makes a PodMonitor.
  # Give each the labels that your Prometheus selects by.
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels: { grafana_dashboard: "1" }

networkPolicy:
  enabled: false
  # Peers, as in a NetworkPolicy. An empty list means anyone.
  admissionFrom: []
  metricsFrom: []
  sshTo: []
  apiServerPorts: [443, 6443]

# Maps from a name to the spec of an Account, a User or a PodRule. An entry may also hold metadata, with labels and
# annotations. Accounts and Users need settings.accounting.
accounts: {}
users: {}
rules: {}
