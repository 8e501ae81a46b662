import base64
import hashlib
import json
import re
import subprocess
import tarfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants

import oma_features as oma
from oma_features.core.files import sha256
from oma_features.pipelines.settings import Settings
from oma_features.zoo import registry, serialization
from oma_features.zoo.card import card_text
from oma_features.zoo.checkpoints import PACKAGED
from tests.helpers import run_python
from tests.stand_in import write_authors_file

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:17c1adfc\nsize 33802301\n"


class Quiet(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@pytest.fixture
def site(serve, tmp_path, monkeypatch):
    """A web server: its URL, and the files that it serves."""
    files = {}

    class Handler(Quiet):
        def do_GET(self):
            self.answer(files.get(self.path, b""), 200 if self.path in files else 404)

    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.delenv("OMA_WEIGHTS", raising=False)
    return serve(Handler), files


@pytest.fixture
def published(site, authors_files, monkeypatch):
    """The files of the site from which `lanet.v0` now comes: /PointModel_v0.pth, then /mirror.pth."""
    url, files = site
    sources = f"{url}/PointModel_v0.pth", f"{url}/mirror.pth"
    v0 = replace(oma.LANet.find_checkpoint("v0"), sources=sources, sha256=sha256(authors_files["v0"]))
    monkeypatch.setattr(oma.LANet, "checkpoints", (*oma.LANet.checkpoints[:2], v0))
    return files


@pytest.mark.pitfall(22)
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (None, "404"),
        (POINTER, "Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>Quota exceeded</title>", "a web page"),
        (b'{"error": "gone"}', "unknown format"),
        (b"", "empty"),
        (b"PK other weights", "SHA-256"),
    ],
)
def test_a_bad_download_is_named_and_not_kept(published, authors_files, tmp_path, cli, body, cause):
    if body is not None:
        published["/PointModel_v0.pth"] = body
    code, _, message = cli("fetch", "lanet.v0", "--to", tmp_path / "weights")
    assert (code, message.count("\n")) == (1, 1)
    assert cause in message
    assert "Put PointModel_v0.pth in" in message
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    published["/mirror.pth"] = authors_files["v0"].read_bytes()
    assert "lanet.v0, trained by the authors" in repr(oma.load("lanet.v0"))


@pytest.mark.pitfall(22, 23)
def test_a_fetched_folder_works_without_the_source(published, authors_files, tmp_path, monkeypatch):
    published["/PointModel_v0.pth"] = authors_files["v0"].read_bytes()
    path, _ = oma.fetch("lanet.v0", "sift+lanet", to=tmp_path / "weights")
    published.clear()
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "another cache"))
    expected = oma.LANet.from_pretrained(authors_files["v0"]).fingerprint()
    assert oma.load("lanet.v0", weights=tmp_path / "weights").fingerprint() == expected
    monkeypatch.setenv("OMA_WEIGHTS", str(tmp_path / "weights"))
    assert oma.LANet.from_pretrained("v0").fingerprint() == expected
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(oma.WeightsError, match="SHA-256"):
        oma.load("lanet.v0")


def test_a_url_loads_and_is_cached(site):
    url, files = site
    files["/model.safetensors"] = (PACKAGED / "lanet.oma-small.safetensors").read_bytes()
    for _ in range(2):
        assert oma.load(f"{url}/model.safetensors").fingerprint() == oma.load("lanet.oma-small").fingerprint()
        files.clear()


def test_a_model_goes_to_a_hub_and_back(serve, tmp_path):
    repo, large, created, commits = {}, {}, [], []

    class Hub(Quiet):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path.endswith("/repos/create"):
                created.append(json.loads(body))
                reply = {"url": f"{url}/team/model"}
            elif "/preupload/" in self.path:
                rows = json.loads(body)["files"]
                modes = {"README.md": "regular", "model.safetensors": "lfs"}  # As the Hub decides.
                reply = {"files": [r | {"uploadMode": modes[r["path"]], "shouldIgnore": False} for r in rows]}
            elif self.path.endswith("/objects/batch"):
                rows = json.loads(body)["objects"]
                reply = {"objects": [r | {"actions": {"upload": {"href": f"{url}/{r['oid']}"}}} for r in rows]}
            elif "/commit/" in self.path:
                rows = [row["value"] for row in map(json.loads, body.splitlines()) if row["key"] != "header"]
                repo.update(
                    {r["path"]: large[r["oid"]] if "oid" in r else base64.b64decode(r["content"]) for r in rows}
                )
                commits.append(dict(repo))
                if len(commits) == 3:
                    repo["README.md"] += b"Edited on the Hub."
                reply = {"commitUrl": f"{url}/team/model/commit/{len(commits):040}", "commitOid": f"{len(commits):040}"}
            else:
                reply = {}
            self.answer(json.dumps(reply).encode())

        def do_PUT(self):
            large[self.path[1:]] = self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(b"")

        def do_GET(self):
            commit = f"{len(commits):040}"
            if (content := repo.get(self.path.rpartition("/")[2])) is None:
                return self.answer(b"", 404, X_Error_Code="EntryNotFound")
            return self.answer(content, ETag=f'"{hashlib.sha256(content).hexdigest()}"', X_Repo_Commit=commit)

        do_HEAD = do_GET

    url = serve(Hub)
    code = """
import oma_features as oma
model = oma.load("lanet.oma-small", suppression_px=2.0)
print(model.push_to_hub("team/model", token="test"))
assert oma.load("team/model").fingerprint() == model.fingerprint()
assert oma.LANet.from_pretrained("team/model@main").suppression_px == 2
for model in oma.load("superpoint", threshold=0.1), oma.load("nearest", ratio=0.7), oma.load("sift"):
    model.push_to_hub("team/model", token="test")
    assert oma.load("team/model").fingerprint() == model.fingerprint()
"""
    hub = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
    assert f"{1:040}" in run_python(code, **hub).stdout
    assert created[0].get("private") or created[0].get("visibility") == "private"
    names = [re.search(rb"^# (.*)", commit["README.md"], re.MULTILINE)[1] for commit in commits]
    assert names == [b"lanet.oma-small", b"superpoint.oma", b"nearest", b"nearest"]


def test_every_checkpoint_has_a_card_that_the_hub_reads():
    for name in oma.list_models():
        record = registry.find_checkpoint(name)
        card = ModelCard(card_text(record, registry.model_class(name.partition(".")[0]).kind))
        assert card.data.library_name == "oma_features"
        assert card.data.license == "other" or card.data.license == record.licence.lower()
        assert all(fact in card.text for fact in (name, record.licence, record.trained_by, record.citation))


def test_a_card_follows_the_model_until_it_is_edited(tmp_path):
    card = oma.SIFT().save_pretrained(tmp_path) / "README.md"
    oma.NearestMatcher(ratio=0.7).save_pretrained(tmp_path)
    assert all(fact in card.read_text() for fact in ("# nearest", "license: apache-2.0", '"ratio": 0.7'))
    card.write_text(edited := card.read_text().replace("# nearest", "# Mine"))
    oma.SIFT().save_pretrained(tmp_path)
    assert card.read_text() == edited
    with pytest.raises(oma.InputError, match="Cannot save the model"):
        oma.SIFT().save_pretrained(card)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickled_code_never_runs(tmp_path):
    torch.save({"model_state": Payload(tmp_path / "ran")}, tmp_path / "model.pth")
    with pytest.raises(oma.WeightsError, match="could run code"):
        oma.LANet.from_pretrained(tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.pitfall(22)
@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state.pop("interestpoint_module.conv1.conv.0.weight"),
        lambda state: state.pop("interestpoint_module.shift_out.bias"),
        lambda state: state.update(extra=torch.zeros(1)),
        lambda state: state.update({"interestpoint_module.score_out.bias": torch.zeros(9)}),
    ],
)
def test_loading_is_strict(authors_files, tmp_path, damage):
    saved = torch.load(authors_files["v0"])
    damage(saved["model_state"])
    torch.save(saved, tmp_path / "model.pth")
    with pytest.raises(oma.WeightsError, match=r"does not fit|not laid out"):
        oma.LANet.from_pretrained(tmp_path / "model.pth")


def test_cut_off_foreign_and_newer_files_are_refused(authors_files, tmp_path, monkeypatch):
    for source in (authors_files["v0"], PACKAGED / "lanet.oma.safetensors"):
        (tmp_path / source.name).write_bytes(source.read_bytes()[:100_000])
        with pytest.raises(oma.WeightsError, match="cut off"):
            oma.LANet.from_pretrained(tmp_path / source.name)
    with pytest.raises(oma.WeightsError, match="holds a sift model"):
        oma.LANet.from_pretrained(oma.SIFT().save_pretrained(tmp_path / "sift"))
    monkeypatch.setattr(serialization, "FORMAT_VERSION", 0)
    with pytest.raises(oma.WeightsError, match="newer"):
        oma.load(tmp_path / "sift")


@pytest.mark.parametrize("name", ["lanett", "lanet.v9", "sift+nope", "./absent", "absent.pth", ""])
def test_unknown_models_are_named(name):
    with pytest.raises(oma.WeightsError, match=name.rpartition("+")[2] or "Unknown model"):
        oma.load(name)


def test_loading_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    oma.load("lanet")
    assert torch.equal(torch.get_rng_state(), before)


def test_the_registry_is_open(monkeypatch, image):
    monkeypatch.setitem(registry.families(), "mine", None)

    @oma.register
    class Mine(oma.SIFT):
        family = "mine"
        checkpoints = (oma.Checkpoint("mine", "nobody", "MIT"),)

    assert oma.list_models("m*") == ["mine"]
    assert len(oma.load("mine+lanet.oma-small").extract(image, max_keypoints=9)) == 9
    with pytest.raises(oma.WeightsError, match="belongs to"):
        oma.register(type("Other", (oma.SIFT,), {"family": "lanet"}))


def test_another_package_adds_a_model_by_an_entry_point(tmp_path):
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[oma_features.models]\ntheirs = plugin:Theirs\n")
    (tmp_path / "plugin.py").write_text(
        "import oma_features as oma\n@oma.register\nclass Theirs(oma.SIFT):\n"
        "    family, checkpoints = 'theirs', (oma.Checkpoint('theirs', 'nobody', 'MIT'),)\n"
    )
    code = "import oma_features as oma; print(oma.list_models()[-1], oma.load('theirs'))"
    assert run_python(code, PYTHONPATH=str(tmp_path)).stdout.startswith("theirs Theirs(")


def test_a_checkpoint_comes_out_of_its_archive(site, tmp_path, monkeypatch):
    url, files = site
    with tarfile.open(tmp_path / "models.tar.gz", "w:gz", compresslevel=0) as archive:
        archive.add(write_authors_file("kp2d_v1", tmp_path / "v1"), "pretrained_models/v1.ckpt")
    files["/models.tar.gz"] = (tmp_path / "models.tar.gz").read_bytes()
    moved = [replace(each, sources=(f"{url}/models.tar.gz#{each.filename}",)) for each in oma.KP2D.checkpoints]
    monkeypatch.setattr(oma.KP2D, "checkpoints", moved)
    assert oma.load("kp2d.v1").fingerprint() == oma.KP2D.from_pretrained(tmp_path / "v1").fingerprint()
    assert oma.fetch("kp2d.v1", to=tmp_path / "weights") == [tmp_path / "weights/kp2d.v1/v1.ckpt"]
    with pytest.raises(oma.WeightsError, match=r"the archive holds no v2\.ckpt"):
        oma.load("kp2d.v2")


def test_a_git_blob_id_vouches_for_a_file(site, tmp_path, monkeypatch):
    url, files = site
    path = write_authors_file("superpoint_magicleap", tmp_path / "renamed.pth")
    blob = subprocess.run(["git", "hash-object", path], capture_output=True, text=True, check=True).stdout.strip()
    record = replace(oma.SuperPoint.find_checkpoint("magicleap"), sources=(f"{url}/v1.pth",), git_blob=blob)
    monkeypatch.setattr(oma.SuperPoint, "checkpoints", [record])
    assert "non-commercial" in oma.SuperPoint.from_pretrained(path).checkpoint.licence
    files["/v1.pth"] = path.read_bytes() + b" "
    with pytest.raises(oma.WeightsError, match="published git blob id"):
        oma.load("superpoint.magicleap")
    files["/v1.pth"] = path.read_bytes()
    assert oma.load("superpoint.magicleap").checkpoint == record


def test_a_saved_folder_is_never_passed_over_for_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    oma.load("lanet.oma-small").save_pretrained("lanet")
    with pytest.raises(oma.WeightsError, match=r"write \./lanet"):
        oma.load("lanet")
    assert oma.load("./lanet").checkpoint.name == "lanet.oma-small"


def test_wrong_options_and_near_names_are_explained():
    with pytest.raises(oma.InputError, match="lanet has no option 'supression_px'"):
        oma.load("lanet", supression_px=1)
    with pytest.raises(oma.InputError, match="load each part"):
        oma.load("sift+lanet", precision="float32")
    with pytest.raises(oma.WeightsError, match=r"Did you mean superpoint\?"):
        oma.load("superpiont")
    assert oma.list_models("unsuperpoint") == ["unsuperpoint.oma"]


@pytest.mark.parametrize("folder", ["lanet.tuned", "~/tuned", "a+b"])
def test_a_folder_is_read_anew_for_every_job(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for spacing in (2.0, 9.0):
        oma.load("lanet.oma-small", suppression_px=spacing).save_pretrained(Path(folder).expanduser())
        assert Settings.resolve({"extractor": folder}).chain().extractor.suppression_px == spacing
