"""Convolutional extractors as ONNX files that take any image size and need nothing around them."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from oma_features.core.errors import InputError, OmaError
from oma_features.core.files import PathLike, atomic
from oma_features.interop.graph import Graph
from oma_features.zoo.checkpoints import PROJECT
from oma_features.zoo.extractors import MAX_KEYPOINTS, Extractor
from oma_features.zoo.merging import Merged
from oma_features.zoo.registry import load

OPSET = 18
OUTPUTS = ["keypoints", "scores", "descriptors"]
TRACED, CHECKED = (203, 301), (150, 131)  # Heights and widths that no stride divides.


def export_onnx(
    extractor: PathLike | Extractor,
    out: PathLike,
    *,
    max_keypoints: int = MAX_KEYPOINTS,
    mask: bool = False,
    weights: PathLike | None = None,
) -> dict[str, Any]:
    """Write a graph that gives what `extract` gives with `max_size=None`, in float32. Returns a summary.

    It takes `image`, RGB (1, 3, H, W) in [0, 1], and if asked a boolean `mask` (1, 1, H, W). It gives `keypoints`
    (N, 2), `scores` (N,) and `descriptors` (N, D), best first.
    """
    try:
        import_module("onnxscript")
    except ImportError as error:
        raise OmaError("Exporting to ONNX needs an extra: pip install 'oma_features[onnx]'") from error
    check_target(out := Path(out))
    if not (isinstance(max_keypoints, int) and max_keypoints >= 1):
        raise InputError(f"max_keypoints must be a whole number from 1, not {max_keypoints!r}")
    model = extractor if isinstance(extractor, nn.Module) else load(extractor, weights=weights)
    record = model.checkpoint
    graph = Graph(model, max_keypoints) if isinstance(model, Extractor) and not isinstance(model, Merged) else None
    if graph is None or not all(any(isinstance(layer, nn.Conv2d) for layer in p.modules()) for p in graph.parts()):
        raise InputError(f"{record.name} is not one convolutional extractor: export one such as lanet or superpoint")

    inputs = ["image", "mask"][: 1 + mask]
    try:
        program = converted(graph, inputs)
    except Exception as error:  # What the exporter cannot follow raises errors of every kind.
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(f"{record.name} cannot be exported with a free image size: {cause}") from error
    facts = {"generator": PROJECT, "checkpoint": record.name, "trained_by": record.trained_by}
    program.model.metadata_props.update(facts, licence=record.licence)
    try:
        with atomic(out) as scratch:
            scratch.write_bytes(program.model_proto.SerializeToString())
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}") from error
    layout = {"inputs": inputs, "outputs": OUTPUTS, "max_keypoints": max_keypoints, "opset": OPSET}
    return {"out": str(out)} | program.model.metadata_props | layout


def converted(graph: Graph, inputs: list[str]) -> Any:
    def example(size: tuple[int, int]) -> tuple[Tensor, ...]:
        image = torch.rand(1, 3, *size, generator=torch.Generator().manual_seed(0))
        return (image, torch.ones(1, 1, *size, dtype=torch.bool))[: len(inputs)]

    free = [dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC) for _ in inputs]
    with torch.no_grad(), quiet_exporter():
        exported = torch.export.export(graph, example(TRACED), dynamic_shapes=free, strict=False)
        exported.module()(*example(CHECKED))  # torch checks here what it assumed of the size. ONNX would not.
        program: Any = torch.onnx.export(
            exported, input_names=inputs, output_names=OUTPUTS, opset_version=OPSET, verbose=False
        )
    net = program.model.graph
    for value in net.inputs:
        value.shape = type(value.shape)([*value.shape[:2], "height", "width"])
    for value in net.outputs:
        value.shape = type(value.shape)(["count", *value.shape[1:]])
    for node in net.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    return program


@contextmanager
def quiet_exporter() -> Iterator[None]:
    """It warns of torchvision's absence, and of its own use of deprecated names."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        log.setLevel(level)


def check_target(out: Path) -> None:
    """Refuse to replace anything but an earlier export."""
    import onnx
    from google.protobuf.message import DecodeError

    if out.suffix.lower() != ".onnx":
        raise InputError(f"Cannot save an ONNX model as {out}: end its name in .onnx")
    try:
        facts = onnx.load_model_from_string(out.read_bytes()).metadata_props
        ours = any((fact.key, fact.value) == ("generator", PROJECT) for fact in facts)
    except (OSError, DecodeError):
        ours = not out.exists()
    if not ours:
        raise InputError(f"{out} exists, and {PROJECT} did not write it: give another name")
