"""The training loop of every model."""

import inspect
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from oma_features.core.devices import has_bfloat16, using_threads
from oma_features.core.errors import InputError
from oma_features.core.files import PathLike, atomic, exclusive, write_json
from oma_features.core.progress import progress_bar
from oma_features.training.data import Source
from oma_features.training.objectives import Objective
from oma_features.training.optimizer import Optimizer
from oma_features.training.recipes import WANTED, Recipe, build, read_recipe
from oma_features.training.team import Team, joined
from oma_features.zoo.checkpoints import Checkpoint
from oma_features.zoo.extractors import Extractor
from oma_features.zoo.matchers import described_by
from oma_features.zoo.merging import Merged
from oma_features.zoo.model import Model
from oma_features.zoo.registry import load, model_class
from oma_features.zoo.serialization import FILENAME, read_weights

log = logging.getLogger(__name__)

STATE = "state.pt"


@dataclass(frozen=True)
class TrainingRun:
    folder: Path  # `oma.load(folder)` gives the best checkpoint.
    best_step: int
    best_score: float
    history: list[dict[str, float]]  # Mean losses and the held-back score, at each validation.


def train(
    recipe: PathLike | Recipe,
    data: PathLike | None,
    out: PathLike,
    *,
    start_from: PathLike | None = None,
    extractor: PathLike | None = None,
    steps: int | None = None,
    weights: PathLike | None = None,
    device: str = "auto",
    threads: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> TrainingRun:
    """Train by a recipe on the folder `data`, keeping in `out` the weights that score best on held-back data.

    `data` is None for a recipe that makes its own. The same call goes on where an interrupted one stopped.
    `start_from` names weights to fine-tune, and `extractor` the one that a matcher is trained for.
    Under torchrun, every process makes the same call.
    """
    if seed < 0:
        raise InputError(f"seed must be a whole number from 0, not {seed}")
    recipe = recipe if isinstance(recipe, Recipe) else read_recipe(recipe)
    recipe = recipe if steps is None else replace(recipe, steps=steps)
    recipe = recipe if extractor is None else replace(recipe, extractor=str(extractor))
    out, folder = Path(out), None if data is None else Path(data)
    with joined(device) as team:
        trainer = build_trainer(recipe, folder, out, start_from, weights, seed, team)
        identity = {
            "recipe": asdict(recipe),
            "seed": seed,
            "start_from": str(start_from),
            "extractor's weights": trainer.model.config.get("fits_hash"),
            "data": None if folder is None else folder.resolve().name,
        }
        with exclusive(out) if team.leads else nullcontext(), using_threads(threads):
            trainer.start(out, identity)
            with progress_bar("Training", recipe.steps - trainer.step, progress and team.leads) as advance:
                while True:
                    if trainer.is_due():
                        trainer.validate()
                        trainer.save(out, identity)
                    if trainer.step == recipe.steps:
                        break
                    trainer.take_step()
                    advance()
    return TrainingRun(out, int(trainer.best["step"]), trainer.best["held_back"], trainer.history)


def build_trainer(
    recipe: Recipe,
    folder: Path | None,
    out: Path,
    start_from: PathLike | None,
    weights: PathLike | None,
    seed: int,
    team: Team,
) -> "Trainer":
    extractor = None if recipe.extractor is None else load(recipe.extractor, team.device, weights=weights)
    model = build_model(recipe, start_from, weights, seed, extractor).to(team.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    model.checkpoint = replace(model.checkpoint, name=f"{model.family}.{out.resolve().name}")
    with seeded(seed, torch.device("cpu")):
        objective = build(recipe.objective)
    if start_from is None and getattr(objective, "needs_start", False):
        raise InputError(f"The recipe's {recipe.objective['kind']!r} needs {WANTED['start']}")
    source = build(
        recipe.data, folder=folder, start=None if start_from is None else model, out=out, extractor=extractor
    )
    return Trainer(recipe, model, source, objective, seed, team)


def build_model(
    recipe: Recipe, start_from: PathLike | None, weights: PathLike | None, seed: int, extractor: Model | None = None
) -> Model:
    options = dict(recipe.model)
    cls = model_class(str(options.pop("family", None)))
    binding = {} if extractor is None else binding_to(extractor, cls)
    options |= binding
    if start_from is not None:
        model = cls.from_pretrained(start_from, weights=weights, **binding)
        model.checkpoint = replace(model.checkpoint, trained_by=f"a user, from {model.checkpoint.name}")
        return model
    with seeded(seed, torch.device("cpu")):
        try:
            model = cls.blank(options, weights)
        except (TypeError, ValueError) as error:
            raise InputError(f"The recipe's model section cannot be used: {error}") from error
    model.checkpoint = Checkpoint(cls.family, "a user", "not stated", citation=cls.checkpoints[0].citation)
    if recipe.warm_start is not None:
        own, other = model.state_dict(), load(recipe.warm_start, weights=weights).state_dict()
        if not (shared := {name: t for name, t in other.items() if name in own and t.shape == own[name].shape}):
            raise InputError(f"The recipe's warm_start, {recipe.warm_start}, has no tensor that fits {cls.family}")
        model.load_state_dict(own | shared)
    return model


def binding_to(extractor: Model, cls: type[Model]) -> dict[str, Any]:
    """The arguments that tie a matcher to an extractor's descriptors."""
    if "fits_hash" not in inspect.signature(cls).parameters:
        raise InputError(f"{cls.family} is not trained for an extractor: leave out --extractor")
    if not isinstance(extractor, Extractor) or isinstance(extractor, Merged):
        raise InputError(f"{extractor.checkpoint.name} is not one extractor: give one such as lanet")
    blank = extractor.extract(np.zeros((32, 32), np.uint8))
    size, name = blank.descriptors.shape[1], described_by(blank.checkpoint)
    return {"descriptor_size": size, "fits": [name], "fits_hash": extractor.weights_hash()}


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's random numbers on the CPU and the device for the block, and give the caller's back after it."""
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        for other in others:
            torch.get_device_module(other).set_rng_state(torch.Generator(other).manual_seed(seed).get_state(), other)
        yield


class Trainer:
    def __init__(
        self, recipe: Recipe, model: Model, source: Source, objective: Objective, seed: int, team: Team | None = None
    ) -> None:
        self.team = team or Team(model.device)
        self.recipe, self.model, self.source, self.objective, self.seed = recipe, model, source, objective, seed
        if not isinstance(model, getattr(objective, "trains", Model)):
            raise InputError(f"The objective {recipe.objective['kind']!r} cannot train a {model.family} model")
        if not list(model.parameters()):
            raise InputError(f"{model.family} has no weights to train")
        modules = dict(model.named_modules())
        for name in recipe.frozen:
            if name not in modules:
                raise InputError(f"The recipe freezes {name!r}, which {model.family} does not have")
            modules[name].requires_grad_(False)
        parts = {"model": model, "objective": objective, "source": source}
        self.saved = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
        self.learners = nn.ModuleList(part.to(model.device) for name, part in self.saved.items() if name != "source")
        self.optimizer = Optimizer(self.learners, recipe.weight_decay, muon=recipe.muon)
        self.step = 0
        self.history: list[dict[str, float]] = []
        self.losses: dict[str, list[float]] = defaultdict(list)
        self.since = time.monotonic()

    @property
    def best(self) -> dict[str, float]:
        return max(self.history, key=lambda entry: entry["held_back"])

    def draw(self, rng: np.random.Generator, *, held_back: bool = False) -> Any:
        batch = self.source.batch(self.recipe.batch_size, rng, self.model.device, held_back=held_back)
        if not isinstance(batch, getattr(self.objective, "reads", object)):
            kinds = self.recipe.objective["kind"], self.recipe.data["kind"]
            raise InputError(f"The objective {kinds[0]!r} cannot learn from data of the kind {kinds[1]!r}")
        return batch

    def take_step(self) -> None:
        device = self.model.device
        # Each step has its own random stream, so a resumed run sees the batches that an unbroken one would.
        rng = np.random.default_rng([self.seed, 0, self.step, self.team.rank])
        batch = self.draw(rng)
        self.learners.train().zero_grad()
        statistics = [buffer.clone() for buffer in self.learners.buffers()]
        with (
            seeded(int(rng.integers(2**62)), device),
            torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device)),
        ):
            losses = self.objective.losses(self.model, batch, self.step)
        torch.stack(list(losses.values())).sum().backward()
        self.team.average_gradients(self.learners.parameters())
        if torch.nn.utils.clip_grad_norm_(self.learners.parameters(), 10.0).isfinite():
            self.optimizer.step(self.recipe.learning_rate_at(self.step))
            for name, value in losses.items():
                self.losses[name].append(value.item())
        else:  # What spoilt the gradient may have spoilt BatchNorm's statistics too.
            for buffer, before in zip(self.learners.buffers(), statistics, strict=True):
                buffer.copy_(before)
        self.step += 1

    def is_due(self) -> bool:
        done = bool(self.history) and self.history[-1]["step"] == self.step
        return not done and (self.step % self.recipe.validate_every == 0 or self.step == self.recipe.steps)

    @torch.no_grad()
    def validate(self) -> None:
        rng, recipe = np.random.default_rng([self.seed, 1]), self.recipe
        self.team.follow_leader(self.learners.eval().buffers())
        scores = [
            self.objective.score(self.model, self.draw(rng, held_back=True)) for _ in range(recipe.validation_batches)
        ]
        score = self.team.leaders(float(np.mean(scores)))
        entry = {"step": self.step, "held_back": score, "seconds": time.monotonic() - self.since}
        self.history.append(entry | {name: float(np.mean(values)) for name, values in self.losses.items()})
        self.losses.clear()
        self.since = time.monotonic()
        log.info(", ".join(f"{name} {value:.5g}" for name, value in self.history[-1].items()))

    def save(self, out: Path, identity: dict[str, Any]) -> None:
        if not self.team.leads:
            return
        state = {name: part.state_dict() for name, part in self.saved.items()}
        # Given a path, torch would not say why a write failed.
        with atomic(out / STATE) as scratch, scratch.open("wb") as file:
            torch.save(
                state | {"optimizer": self.optimizer.state_dict(), "history": self.history, "identity": identity},
                file,
            )
        self.publish(out)

    def publish(self, out: Path) -> None:
        if self.best is self.history[-1]:
            self.model.save_pretrained(out, half=True)
        write_json(out / "history.json", self.history)

    def start(self, out: Path, identity: dict[str, Any]) -> None:
        self.team.total(0)  # The others wait until the leader holds the folder.
        if (out / STATE).exists():
            self.resume(out / STATE, identity)
        elif (out / FILENAME).exists():
            raise InputError(f"{out} already holds a model: train into another folder")
        if self.team.leaders(len(self.history)) != len(self.history):
            raise InputError(f"{out} differs between the machines: give a folder that they share")
        self.team.follow_leader(self.learners.parameters())

    def resume(self, path: Path, identity: dict[str, Any]) -> None:
        state = read_weights(path).content
        if changed := [name for name in identity if state["identity"].get(name) != identity[name]]:
            raise InputError(
                f"{path.parent} holds a run with another {' and '.join(changed)}: repeat its command to go on, "
                f"or train into a new folder with --start-from {path.parent}"
            )
        for name, part in self.saved.items():
            part.load_state_dict(state[name])
        self.optimizer.load_state_dict(state["optimizer"])
        self.history = state["history"]
        self.step = int(self.history[-1]["step"])
        if self.team.leads:
            self.publish(path.parent)  # In case the run was killed between its two writes.
        log.info("Going on from step %d", self.step)
