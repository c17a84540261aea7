# Four MPI ranks on two nodes, in one Slurm job. The image needs an MPI and the program, and no sshd.
apiVersion: k8s-slurm-injector.io/v1alpha1
kind: MiniCluster
metadata:
  name: allreduce
spec:
  size: 2
  tasks: 4
  deadlineSeconds: 600
  pod:
    annotations:
      k8s-slurm-injector/partition: main
  containers:
    - image: lab.local/mpi:1
      launcher: true
      command: mpirun -n $MINICLUSTER_TASKS allreduce
