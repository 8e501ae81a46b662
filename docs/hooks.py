"""MkDocs hooks. The site has the repository's layout, so that one link serves in both, and two generated pages."""

from collections import defaultdict
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import oma_features as oma
from oma_features.zoo.registry import describe_models

ROOT = Path(__file__).parents[1]
CARDS = "detectors", "descriptors", "matchers", "segmenters"
SHOWN = (
    "*.md",
    "LICENSE",
    "docs/*.md",
    "zoo/*.md",
    "zoo/*.png",
    "examples/**/*.py",
    "examples/*.ipynb",
    "oma_features/**/*.py",
)
TITLES = {
    "pipelines": "Jobs",
    "core": "Results and errors",
    "zoo": "Base classes and the registry",
    "viz": "Plots",
    "interop": "Other libraries",
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path for pattern in [*SHOWN, *(f"{kind}/*/*" for kind in CARDS)] for path in sorted(ROOT.glob(pattern))]
    own = [File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)) for path in paths]
    pages = {"docs/api.md": reference(), "docs/checkpoints.md": checkpoints()}
    return Files([*theme, *own, *(File.generated(config, name, content=text) for name, text in pages.items())])


def reference() -> str:
    sections = defaultdict[str, list[str]](list)
    for name, module in sorted(oma._HOMES.items()):
        layer = module.split(".")[1]
        sections[TITLES.get(layer, layer.capitalize())].append(f"::: {module}.{name}")
    parts = ("\n\n".join([f"## {title}", *entries]) for title, entries in sorted(sections.items()))
    return "\n\n".join(["# Python API", "Each of these is a name of `oma_features` itself.", *parts])


def checkpoints() -> str:
    lines = ["# All checkpoints", "", "| Name | Kind | Trained by | Licence | Paper |", "|---|---|---|---|---|"]
    for row in describe_models():
        (card,) = ROOT.glob(f"*s/{row['name'].partition('.')[0]}/README.md")
        name = f"[`{row['name']}`](../{card.relative_to(ROOT).as_posix()}){' (default)' * row['default']}"
        lines.append(f"| {name} | {row['kind']} | {row['trained_by']} | {row['licence']} | {row['citation']} |")
    return "\n".join(lines)
