"""Checkpoints as records, and getting their files: from the wheel, a prefetched folder, the Hub or a URL."""

import hashlib
import os
import shutil
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urldefrag, urlsplit

import torch

from oma_features.core.errors import WeightsError
from oma_features.core.files import PathLike, atomic, sha256

PACKAGED = Path(__file__).parent / "weights"
PROJECT = "oma_features"


@dataclass(frozen=True)
class Checkpoint:
    """One set of weights, and where it comes from."""

    name: str  # family.checkpoint
    trained_by: str
    licence: str
    # Tried in order: "wheel:FILE", "hf://OWNER/REPO/FILE", a URL, or a tar archive's URL and "#FILE".
    # Empty for a method without weights.
    sources: tuple[str, ...] = ()
    revision: str | None = None  # Fills "{revision}" in a source; Hub sources take it as OWNER/REPO@REVISION.
    sha256: str | None = None
    git_blob: str | None = None  # What `git hash-object` prints, for a file whose SHA-256 was never published.
    citation: str = ""
    config: Mapping[str, Any] = field(default_factory=dict)  # The constructor arguments that these weights fit.
    # Published as the best for IMC 2021, at 1024 px and 2048 keypoints.
    ratio: float | None = None
    degensac_px: Mapping[str, float] = field(default_factory=dict)  # By data set.

    @property
    def locations(self) -> list[str]:
        return [source.replace("{revision}", self.revision or "main") for source in self.sources]

    @property
    def filename(self) -> str:
        address = urlsplit(self.sources[0])
        return address.fragment or PurePosixPath(address.path).name

    @property
    def offline(self) -> bool:
        return not self.sources or self.sources[0].startswith("wheel:")

    def has_hash_of(self, path: Path) -> bool:
        if self.git_blob:
            return hashlib.sha1(b"blob %d\0" % path.stat().st_size + path.read_bytes()).hexdigest() == self.git_blob
        return self.sha256 is not None and sha256(path) == self.sha256


def shipped(name: str, citation: str, **config: Any) -> Checkpoint:
    """The record of one of the project's own checkpoints, which the wheel carries."""
    return Checkpoint(name, PROJECT, "Apache-2.0", (f"wheel:{name}.safetensors",), citation=citation, config=config)


def tuned(ratio: float, phototourism_px: float, pragueparks_px: float) -> dict[str, Any]:
    """The fields of a `Checkpoint` that hold its published thresholds."""
    return {"ratio": ratio, "degensac_px": {"phototourism": phototourism_px, "pragueparks": pragueparks_px}}


def locate(checkpoint: Checkpoint, weights: PathLike | None = None) -> Path:
    """The checkpoint's file, verified. The folder `weights`, else `OMA_WEIGHTS`, is looked at before any download."""
    if folder := weights or os.environ.get("OMA_WEIGHTS"):
        if not Path(folder).is_dir():
            raise WeightsError(f"The weights folder {folder} does not exist: `oma fetch NAME --to {folder}` makes it")
        path = Path(folder, checkpoint.name, checkpoint.filename)
        if path.exists() and not checkpoint.offline:
            return verified(path, checkpoint, str(path))
    failures = []
    for location in checkpoint.locations:
        try:
            return obtain(location, checkpoint)
        except WeightsError as error:
            failures.append(str(error).rstrip("."))
    raise WeightsError(
        f"Cannot get {checkpoint.name}. {'. '.join(failures)}. Put {checkpoint.filename} in DIR/{checkpoint.name}/ "
        f"(`oma fetch {checkpoint.name} --to DIR` does, where it can download) and give --weights DIR or OMA_WEIGHTS"
    )


def copy_to(checkpoint: Checkpoint, folder: Path) -> Path:
    """Put the checkpoint's file where `locate` looks for it in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    source, target = locate(checkpoint, folder), folder / checkpoint.name / checkpoint.filename
    if source != target:
        with atomic(target) as scratch:
            shutil.copyfile(source, scratch)
    return target


def obtain(location: str, record: Checkpoint | None = None) -> Path:
    """The local file for one source. A bad download never enters the cache."""
    if location.startswith("wheel:"):
        return verified(PACKAGED / location.removeprefix("wheel:"), record, location)
    import huggingface_hub as hub
    from huggingface_hub.errors import HTTPError

    try:
        if location.startswith("hf://"):
            owner, repo, filename = location.removeprefix("hf://").split("/", 2)
            repo, _, revision = repo.partition("@")
            path = Path(
                hub.hf_hub_download(f"{owner}/{repo}", filename, revision=revision or None, library_name=PROJECT)
            )
            return verified(path, record, location)
        path = hub.cached_assets_path(PROJECT) / hashlib.sha256(location.encode()).hexdigest()[:32]
        if path.exists():
            return verified(path, record, str(path))
        if hub.is_offline_mode():
            raise OSError("HF_HUB_OFFLINE is set")
        with atomic(path) as scratch:
            download(location, scratch)
            verified(scratch, record, location)
    except (OSError, ValueError, EOFError, HTTPException, tarfile.TarError, HTTPError) as error:
        raise WeightsError(f"Downloading {location} failed: {(str(error).splitlines() or [''])[0]}") from error
    return path


def download(location: str, path: Path) -> None:
    url, member = urldefrag(location)
    torch.hub.download_url_to_file(url, str(path), progress=os.isatty(2))
    if member:
        with tarfile.open(path) as archive:
            entry = next((each for each in archive if each.isfile() and PurePosixPath(each.name).name == member), None)
            if entry is None or (file := archive.extractfile(entry)) is None:
                raise OSError(f"the archive holds no {member}")
            content = file.read()
        path.write_bytes(content)


def verified(path: Path, record: Checkpoint | None, origin: str) -> Path:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise WeightsError(f"{origin} is a Git LFS pointer, not the weights that it points to")
    if not (is_safetensors(start) or start.startswith((b"PK", b"\x80"))):
        kind = "empty" if not start else "a web page" if start.lstrip().startswith(b"<") else "of an unknown format"
        raise WeightsError(f"{origin} is {kind}, not a safetensors or PyTorch file")
    if record and (record.sha256 or record.git_blob) and not record.has_hash_of(path):
        published = f"git blob id, {record.git_blob}" if record.git_blob else f"SHA-256, {record.sha256}"
        raise WeightsError(f"{origin} does not have the published {published}")
    return path


def is_safetensors(start: bytes) -> bool:
    return start[4:9] == b"\0\0\0\0{"  # A 64-bit header length, then JSON.
