"""What every model shares: its checkpoint record, loading, saving and uploading."""

import hashlib
import inspect
import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from oma_features.core.errors import InputError, WeightsError
from oma_features.core.files import PathLike, atomic
from oma_features.zoo.card import CARD, card_text, is_unedited
from oma_features.zoo.checkpoints import PROJECT, Checkpoint, locate
from oma_features.zoo.serialization import FILENAME, WeightFile, find_file, read_weights, write_weights


class Model(nn.Module):
    """Base of all detectors, descriptors and matchers.

    A subclass hands its constructor's arguments to `__init__`, builds its layers, and calls `load_default()` if
    `pretrained` is set.
    """

    kind: ClassVar[str]  # Set by the base classes, for listings.
    family: ClassVar[str]
    checkpoints: ClassVar[tuple[Checkpoint, ...]]  # The default comes first.
    anchor: Tensor
    foundation: str | None = None  # Identifies borrowed weights that the state dict leaves out, such as a backbone's.

    def __init__(self, **config: Any) -> None:
        super().__init__()
        self.config = config
        self.checkpoint = Checkpoint(f"{self.family}.untrained", trained_by="nobody", licence="none")
        self.register_buffer("anchor", torch.empty(0), persistent=False)  # Follows `to()`, even without weights.

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments and the plain attributes, as they are now."""
        plain = {name: value for name, value in vars(self).items() if isinstance(value, bool | int | float | str)}
        return self.config | {name: value for name, value in plain.items() if name != "training"}

    @classmethod
    def from_pretrained(cls, source: PathLike, *, weights: PathLike | None = None, **options: Any) -> Self:
        """Load a checkpoint name, a Hub id, a URL, a saved folder or an authors' file. `options` go to the constructor.

        `weights` is a folder from `oma fetch`, looked at before any download.
        """
        named = cls.find_checkpoint(source) if isinstance(source, str) else None
        if named and Path(source, FILENAME).exists():
            raise WeightsError(f"{source} is both {named.name} and a saved model here: write ./{source}, or move it")
        cls.check_options(options)
        if named and not named.sources:
            return cls(**{**named.config, **options}, pretrained=True)
        return cls.from_file(cls.read(named, weights) if named else cls.open(source), named, weights, **options)

    @classmethod
    def check_options(cls, options: Mapping[str, Any]) -> None:
        if unknown := options.keys() - inspect.signature(cls).parameters.keys():
            raise InputError(f"{cls.family} has no option {min(unknown)!r}")

    @classmethod
    def read(cls, checkpoint: Checkpoint, weights: PathLike | None = None) -> WeightFile:
        return read_weights(locate(checkpoint, weights))

    @classmethod
    def open(cls, source: PathLike) -> WeightFile:
        path = find_file(str(source))
        if path is None:
            known = ", ".join(checkpoint.name for checkpoint in cls.checkpoints)
            raise WeightsError(f"{source!r} is no checkpoint of {cls.family}, file or folder. Its checkpoints: {known}")
        return read_weights(path)

    @classmethod
    def files(cls, name: str, beside: Sequence[str] = ()) -> list[Checkpoint]:
        """A record for each file that `oma fetch` gets for one of this family's names, used `beside` other models."""
        checkpoint = cls.find_checkpoint(name)
        return [checkpoint] if checkpoint and checkpoint.sources else []

    @classmethod
    def find_checkpoint(cls, name: str) -> Checkpoint | None:
        if name == cls.family:
            return cls.checkpoints[0]
        return next((known for known in cls.checkpoints if known.name in (name, f"{cls.family}.{name}")), None)

    @classmethod
    def from_file(
        cls, file: WeightFile, named: Checkpoint | None = None, weights: PathLike | None = None, **options: Any
    ) -> Self:
        with torch.random.fork_rng(devices=[]):  # Loading must not use up the caller's random numbers.
            checkpoint, state = cls.interpret(file)
            checkpoint = named or cls.recognise(file) or checkpoint
            model = cls.blank({**checkpoint.config, **options}, weights)
        return model.adopt(checkpoint, state)

    @classmethod
    def blank(cls, config: Mapping[str, Any], weights: PathLike | None) -> Self:
        """A model that is ready for a checkpoint's state. One that builds on a foundation model loads it here."""
        return cls(**config, pretrained=False)

    @classmethod
    def recognise(cls, file: WeightFile) -> Checkpoint | None:
        """The record of an authors' file, by its hash: it keeps its name and licence wherever it is loaded from."""
        return next((known for known in cls.checkpoints if not file.checkpoint and known.has_hash_of(file.path)), None)

    @classmethod
    def interpret(cls, file: WeightFile) -> tuple[Checkpoint, Mapping[str, Tensor]]:
        if file.checkpoint is not None:
            if file.family != cls.family:
                raise WeightsError(
                    f"{file.path} holds a {file.family} model, not {cls.family}: load it with `oma.load`"
                )
            return file.checkpoint, file.content
        try:
            config, state = cls.convert(file.content)
        except (KeyError, TypeError, AttributeError, ValueError, RuntimeError) as error:
            cause = f"{error!r:.300}"
            raise WeightsError(f"{file.path} is not laid out like a checkpoint of {cls.family}: {cause}") from error
        return Checkpoint(f"{cls.family}.{file.path.stem}", "unknown", "unknown", config=config), state

    @classmethod
    def convert(cls, content: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Turn what the authors saved into constructor arguments and a state dict of this class."""
        return {}, dict(content)

    def load_default(self, weights: PathLike | None = None) -> None:
        """Load the first checkpoint that fits the constructor's arguments."""
        checkpoint = next((known for known in self.checkpoints if known.config.items() <= self.config.items()), None)
        if checkpoint is None:
            raise WeightsError(f"No checkpoint of {self.family} fits {self.config}: load one by name, or a file")
        state = self.interpret(self.read(checkpoint, weights))[1] if checkpoint.sources else self.state_dict()
        self.adopt(checkpoint, state)

    def adopt(self, checkpoint: Checkpoint, state: Mapping[str, Tensor]) -> Self:
        try:
            self.load_state_dict(state)
        except RuntimeError as error:
            raise WeightsError(f"{checkpoint.name} does not fit: {' '.join(str(error).split())[:300]}") from error
        self.checkpoint = checkpoint
        return self.eval()

    def fingerprint(self) -> str:
        """A hash of everything that decides this model's output: its class, arguments and present weights."""
        parts = [[part.family, part.settings] for part in self.modules() if isinstance(part, Model)]
        return self.hash_with(json.dumps(parts, sort_keys=True, default=str))

    def hash_with(self, text: str) -> str:
        """A hash of the text and the present weights."""
        digest = hashlib.sha256(text.encode())
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy())
        return digest.hexdigest()

    def save_pretrained(self, folder: PathLike, *, half: bool = False) -> Path:
        """Write `model.safetensors`, which `oma.load(folder)` reads back, and a model card, unless you edited that."""
        folder = Path(folder)
        state = {name: t.half() if half and t.ndim > 1 else t for name, t in self.state_dict().items()}
        record = replace(self.checkpoint, config={name: self.settings[name] for name in self.config})
        try:
            write_weights(folder / FILENAME, state, self.family, record)
            if not (folder / CARD).exists() or is_unedited(folder / CARD):
                with atomic(folder / CARD) as scratch:
                    scratch.write_text(card_text(record, self.kind), encoding="utf-8")
        except OSError as error:
            raise InputError(f"Cannot save the model in the folder {folder}: {error.strerror}") from error
        return folder

    def push_to_hub(self, repo_id: str, *, private: bool = True, token: str | None = None) -> str:
        """Upload the model, and return the commit's address. A new repository is private unless asked otherwise."""
        import huggingface_hub as hub
        from huggingface_hub.errors import HTTPError

        api = hub.HfApi(token=token, library_name=PROJECT)
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder)  # First, so that a model which cannot be saved leaves no empty repository.
            try:
                repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
                edited = api.file_exists(repo_id, CARD) and not is_unedited(Path(api.hf_hub_download(repo_id, CARD)))
                kept = [CARD] if edited else []
                return api.upload_folder(repo_id=repo_id, folder_path=folder, ignore_patterns=kept).commit_url
            except (OSError, ValueError, HTTPError) as error:
                cause = " ".join(str(error).split())
                raise WeightsError(f"Cannot upload to {repo_id} (`hf auth login` signs in): {cause}") from error

    def __repr__(self) -> str:
        weighted = self.state_dict() or list(self.parameters())
        origin = f"trained by {self.checkpoint.trained_by}" if weighted else "no weights"
        settings = "".join(f", {name}={self.settings[name]!r}" for name in self.config)
        return f"{type(self).__name__}({self.checkpoint.name}, {origin}{settings})"
