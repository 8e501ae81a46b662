"""An objective for the torchrun test. It notes what each process sees, spoils step 1 in one, and fails on demand."""

import hashlib
import json
import os
from pathlib import Path

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from oma_features.core.errors import InputError
from oma_features.training.objectives import KeypointObjective


def digest(tensors):
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in tensors)).hexdigest()


class Noting(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.rank, self.probe = KeypointObjective(), int(os.environ["RANK"]), nn.Parameter(torch.zeros(2))
        self.score, self.ratio = self.inner.score, None
        register_optimizer_step_pre_hook(lambda *_: setattr(self, "ratio", float(torch.div(*self.probe.grad))))

    def losses(self, model, batch, step):
        note = {"step": step, "batch": digest([batch.images]), "weights": digest(model.parameters())}
        with Path(os.environ["NOTES"], f"{self.rank}.txt").open("a") as file:
            print(json.dumps(note | {"ratio": self.ratio}), file=file)
        if self.rank and str(step) == os.environ.get("FAIL_AT"):
            raise InputError("The second process gives up")
        losses = self.inner.losses(model, batch, step) | {"probe": (1 + 2 * self.rank) * self.probe[0] + self.probe[1]}
        if (step, self.rank) == (1, 0):
            losses["spoilt"] = model.propose(model.encode(batch.images * torch.nan))[1].sum()
        return losses
