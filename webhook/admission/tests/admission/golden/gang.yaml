metadata:
  name: gang-0
  labels:
    k8s-slurm-injector/injection: enabled
    k8s-slurm-injector/gang: train
    k8s-slurm-injector/gang-size: "2"
    k8s-slurm-injector/ngpus: "4"
spec:
  schedulingGates: [{ name: example.com/quota }]
  containers:
    - name: main
      env: [{ name: MASTER_PORT, value: "1234" }]
