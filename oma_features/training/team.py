"""The processes that torchrun starts for one run.

Gradients are averaged here and not by DistributedDataParallel, which only sees what passes through `forward`.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from oma_features.core.devices import find_device
from oma_features.core.errors import OmaError


def own_rank() -> int:
    """0 for the process that writes and prints."""
    return int(os.environ["RANK"]) if distributed.is_torchelastic_launched() else 0


@dataclass(frozen=True)
class Team:
    """Every process must make the same calls in the same order. By default it is one process alone."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def total(self, value: float) -> float:
        """The sum over the processes. It waits for all."""
        tensor = torch.tensor(value, dtype=torch.float64, device=self.device if self.size > 1 else "cpu")
        self.exchange(distributed.all_reduce, tensor)
        return tensor.item()

    def leaders(self, value: float) -> float:
        return self.total(value if self.leads else 0)

    def follow_leader(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            self.exchange(distributed.broadcast, shared := tensor.detach().contiguous(), 0)
            tensor.detach().copy_(shared)

    def average_gradients(self, parameters: Iterable[Tensor]) -> None:
        """A weight that no process used keeps None, so that the optimiser leaves it alone."""
        if self.size == 1:
            return
        trained = [each for each in parameters if each.requires_grad]
        parts = [each.new_zeros(each.numel()) if each.grad is None else each.grad.flatten() for each in trained]
        parts.append(parts[0].new_tensor([each.grad is not None for each in trained]))
        self.exchange(distributed.all_reduce, flat := torch.cat(parts) / self.size)
        *means, used = flat.split([len(part) for part in parts])
        for each, mean, share in zip(trained, means, used.tolist(), strict=True):
            # In the weight's own memory layout, which the fused optimiser counts on.
            each.grad = torch.empty_like(each).copy_(mean.view(each.shape)) if share else None

    def exchange(self, operation: Callable[..., object], *arguments: object) -> None:
        try:
            if self.size > 1:
                operation(*arguments)
        except RuntimeError as error:
            raise OmaError(f"Process {self.rank} has lost another of this run: see that one's error") from error


@contextmanager
def joined(device: str) -> Iterator[Team]:
    """Under torchrun, join the other processes for the block, each on the GPU of its LOCAL_RANK."""
    target = find_device(device)
    if not distributed.is_torchelastic_launched():
        yield Team(target)
        return
    with ExitStack() as stack:
        if target.type == "cuda":
            target = find_device(f"cuda:{os.environ['LOCAL_RANK']}")
            stack.enter_context(torch.cuda.device(target))
        if not distributed.is_initialized():
            distributed.init_process_group("nccl" if target.type == "cuda" else "gloo")
            stack.callback(distributed.destroy_process_group)
        if own_rank():
            log = logging.getLogger("oma_features")
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        yield Team(target, own_rank(), distributed.get_world_size())
