"""Runs one task on each of the two workers, which each have four GPUs, and prints where they ran."""
import os

import ray


@ray.remote(num_gpus=4, num_cpus=0)
class Worker:
    def node(self) -> str:
        return os.environ["SLURMD_NODENAME"]


ray.init(address="auto")
workers: list[ray.actor.ActorHandle] = [Worker.remote() for _ in range(2)]
print("result:", *sorted(ray.get([worker.node.remote() for worker in workers])), flush=True)
