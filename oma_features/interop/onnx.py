"""Convolutional extractors and `glue` as ONNX files that take any size and need nothing around them."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oma_features.core.errors import InputError, OmaError
from oma_features.core.files import PathLike, atomic
from oma_features.interop.graph import Graph, MatcherGraph
from oma_features.matchers.glue import GlueMatcher
from oma_features.zoo.checkpoints import PROJECT
from oma_features.zoo.extractors import MAX_KEYPOINTS, Extractor
from oma_features.zoo.merging import Merged
from oma_features.zoo.model import Model
from oma_features.zoo.registry import load

OPSET = 18
OUTPUTS = ["keypoints", "scores", "descriptors"]
TRACED, CHECKED = (203, 301), (150, 131)  # Heights and widths, or counts, that no stride divides.


def export_onnx(
    model: PathLike | Extractor | GlueMatcher,
    out: PathLike,
    *,
    max_keypoints: int = MAX_KEYPOINTS,
    mask: bool = False,
    weights: PathLike | None = None,
) -> dict[str, Any]:
    """Write a graph that gives what `extract` gives with `max_size=None`, in float32. Returns a summary.

    It takes `image`, RGB (1, 3, H, W) in [0, 1], and if asked a boolean `mask` (1, 1, H, W). It gives `keypoints`
    (N, 2), `scores` (N,) and `descriptors` (N, D), best first.

    A checkpoint of `glue` gives what `match` gives. It takes each image's `keypoints0`, `descriptors0` and
    `image_size0` (2,), and the same with 1, all float32 and not empty. It gives `indices` (M, 2) and `scores` (M,).
    """
    try:
        import_module("onnxscript")
    except ImportError as error:
        raise OmaError("Exporting to ONNX needs an extra: pip install 'oma_features[onnx]'") from error
    check_target(out := Path(out))
    if not (isinstance(max_keypoints, int) and max_keypoints >= 1):
        raise InputError(f"max_keypoints must be a whole number from 1, not {max_keypoints!r}")
    loaded = model if isinstance(model, nn.Module) else load(model, weights=weights)
    record = loaded.checkpoint
    plan = (
        matcher_plan(loaded, mask) if isinstance(loaded, GlueMatcher) else extractor_plan(loaded, max_keypoints, mask)
    )
    try:
        program = converted(plan)
    except Exception as error:  # What the exporter cannot follow raises errors of every kind.
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(f"{record.name} cannot be exported with a free size: {cause}") from error
    facts = {"generator": PROJECT, "checkpoint": record.name, "trained_by": record.trained_by}
    program.model.metadata_props.update(facts, licence=record.licence)
    try:
        with atomic(out) as scratch:
            scratch.write_bytes(program.model_proto.SerializeToString())
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}") from error
    layout = {"inputs": list(plan.inputs), "outputs": plan.outputs, "opset": OPSET}
    layout |= {} if isinstance(loaded, GlueMatcher) else {"max_keypoints": max_keypoints}
    return {"out": str(out)} | program.model.metadata_props | layout


class Plan(NamedTuple):
    graph: nn.Module
    example: Callable[[int, int], tuple[Tensor, ...]]  # Inputs of two sizes.
    inputs: dict[str, dict[int, str]]  # The free axes of each, and their names.
    outputs: list[str]


def extractor_plan(model: Model, max_keypoints: int, mask: bool) -> Plan:
    graph = Graph(model, max_keypoints) if isinstance(model, Extractor) and not isinstance(model, Merged) else None
    if graph is None or not all(any(isinstance(layer, nn.Conv2d) for layer in p.modules()) for p in graph.parts()):
        raise InputError(
            f"{model.checkpoint.name} is not one convolutional extractor: export one such as lanet, or glue.oma-small"
        )

    def example(*size: int) -> tuple[Tensor, ...]:
        image = torch.rand(1, 3, *size, generator=torch.Generator().manual_seed(0))
        return (image, torch.ones(1, 1, *size, dtype=torch.bool))[: 1 + mask]

    return Plan(graph, example, {name: {2: "height", 3: "width"} for name in ["image", "mask"][: 1 + mask]}, OUTPUTS)


def matcher_plan(model: GlueMatcher, mask: bool) -> Plan:
    if model.config["descriptor_size"] is None or mask:
        names = ", ".join(each.name for each in model.checkpoints)
        raise InputError(f"Export one checkpoint of glue, without --mask: {names}")

    def example(*counts: int) -> tuple[Tensor, ...]:
        random = partial(torch.rand, generator=torch.Generator().manual_seed(0))
        sides = (
            (99 * random(n, 2), random(n, model.config["descriptor_size"]), torch.full((2,), 99.0)) for n in counts
        )
        return tuple(tensor for side in sides for tensor in side)

    inputs: dict[str, dict[int, str]] = {}
    for side in "01":
        inputs |= {f"keypoints{side}": {0: f"count{side}"}, f"descriptors{side}": {0: f"count{side}"}}
        inputs[f"image_size{side}"] = {}
    return Plan(MatcherGraph(model), example, inputs, ["indices", "scores"])


def converted(plan: Plan) -> Any:
    free = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in plan.inputs.values()]
    with torch.no_grad(), quiet_exporter():
        exported = torch.export.export(plan.graph, plan.example(*TRACED), dynamic_shapes=free, strict=False)
        exported.module()(*plan.example(*CHECKED))  # torch checks here what it assumed of the size. ONNX would not.
        program: Any = torch.onnx.export(
            exported, input_names=list(plan.inputs), output_names=plan.outputs, opset_version=OPSET, verbose=False
        )
    net = program.model.graph
    for value, axes in zip(net.inputs, plan.inputs.values(), strict=True):
        value.shape = type(value.shape)([axes.get(axis, size) for axis, size in enumerate(value.shape)])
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
