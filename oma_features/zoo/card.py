"""The model card of a saved model. Its last line is a hash of the rest, which tells whether anyone has edited it."""

import hashlib
import json
from pathlib import Path

import yaml

from oma_features.zoo.checkpoints import PROJECT, Checkpoint

CARD = "README.md"
HUB_LICENCES = {"apache-2.0", "bsd-3-clause", "mit"}  # The Hub refuses a card with a name that it does not know.
USES = {
    "detector": 'keypoints = model.detect("a.jpg")',
    "descriptor": 'features = model.describe("a.jpg", oma.load("lanet").detect("a.jpg"))',
    "extractor": 'features = model.extract("a.jpg")',
    "matcher": "matches = model.match(features0, features1)",
}


def card_text(record: Checkpoint, kind: str) -> str:
    licence = record.licence.lower() if record.licence.lower() in HUB_LICENCES else "other"
    header = {"library_name": PROJECT, "license": licence, "tags": ["image-matching", record.name.partition(".")[0]]}
    facts = {"Kind": kind, "Trained by": record.trained_by, "Licence": record.licence, "Method": record.citation}
    facts["Settings"] = f"`{json.dumps(record.config)}`" if record.config else ""
    listed = "".join(f"- {name}: {fact}\n" for name, fact in facts.items() if fact)
    use = USES.get(kind, 'matches = model.match("a.jpg", "b.jpg")')
    code = f'import {PROJECT} as oma\n\nmodel = oma.load("OWNER/REPO")  # Its Hub id, or its folder.\n{use}'
    return signed(f"---\n{yaml.safe_dump(header)}---\n\n# {record.name}\n\n{listed}\n```python\n{code}\n```\n\n")


def signed(text: str) -> str:
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return f"{text}<!-- Saving a model here renews this card, unless you edit it. {digest} -->\n"


def is_unedited(path: Path) -> bool:
    text = path.read_text(encoding="utf-8", errors="replace")
    return text == signed(text.rpartition("<!--")[0])
