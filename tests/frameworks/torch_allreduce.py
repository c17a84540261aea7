"""Each process that torchrun starts prints its place and a sum over all of them."""
import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total: torch.Tensor = torch.ones(1)
dist.all_reduce(total)
sys.stdout.write(f"result: rank {dist.get_rank()} of {dist.get_world_size()} met {total.item():.0f}\n")
dist.destroy_process_group()
