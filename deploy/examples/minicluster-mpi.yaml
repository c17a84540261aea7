# Four MPI ranks on two nodes, in one Slurm job. The image needs an MPI and the program, and no sshd.
apiVersion: k8s-slurm-injector.io/v1alpha1
kind: MiniCluster
metadata:
  name: pi
spec:
  size: 2
  tasks: 4
  deadlineSeconds: 600
  pod:
    annotations:
      k8s-slurm-injector/ncpus: "1"
  containers:
    - image: mpioperator/mpi-pi:openmpi
      launcher: true
      command: mpirun -n $MINICLUSTER_TASKS /home/mpiuser/pi
