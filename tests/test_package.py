import json
import re
import subprocess
import sys
import zipfile

import pytest

import oma_features as oma
from oma_features.zoo.registry import describe_models
from tests.helpers import ROOT, run_python

# Code for a fresh process. It fails on any use of the network, and `state()` is what a guest must leave as it was.
WATCH = """
import logging, os, sys
import cv2, numba, numpy, pycolmap, scipy.sparse, scipy.spatial, torch, torch._dynamo

def state():
    backends = torch.backends
    return (torch.get_num_threads(), cv2.getNumThreads(), torch.is_grad_enabled(), torch.get_default_dtype(),
            backends.cudnn.benchmark, backends.cudnn.deterministic, backends.mkldnn.enabled,
            backends.cuda.flash_sdp_enabled(), backends.cuda.math_sdp_enabled(), torch.get_float32_matmul_precision(),
            torch.are_deterministic_algorithms_enabled(), pycolmap.logging.minloglevel, logging.root.handlers[:],
            logging.root.level, sorted(os.environ), torch.get_rng_state().tolist(),
            numpy.random.get_state()[1].tolist())

def assert_unchanged():
    changed = [(a, b) for a, b in zip(before, state()) if a != b]
    assert not changed, changed

def forbid(event, _):
    assert event not in forbidden, event

forbidden = {"socket.connect", "socket.getaddrinfo"}
sys.addaudithook(forbid)
before = state()
"""


def test_help_loads_nothing_heavy():
    code = """
import atexit, sys
atexit.register(lambda: print(sorted({"torch", "numpy", "cv2", "pycolmap", "numba"} & sys.modules.keys())))
from oma_features.cli.app import main
main()
"""
    output = run_python(code, "--help").stdout
    assert "reconstruct" in output
    assert output.endswith("[]\n")


@pytest.mark.pitfall(23, 27)
def test_the_package_is_a_quiet_offline_guest(rendered, tmp_path):
    code = """
from oma_features import *
load('lanet').extract(sys.argv[1] + "/0.png")
reconstruct(sys.argv[1], sys.argv[2], threads=3)
assert_unchanged()
"""
    done = run_python(WATCH + code, rendered.images, tmp_path)
    assert done.stdout == done.stderr == ""


def test_type_checkers_see_every_public_name():
    typed = re.findall(r"import (\w+) as \1", (ROOT / "oma_features" / "__init__.py").read_text())
    assert sorted(typed) == oma.__all__


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The wheel, unpacked."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    (wheel,) = folder.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(folder / "site")
    return folder / "site"


def test_the_wheel_carries_weights_and_recipes(site):
    assert (site / "oma_features/py.typed").exists()
    assert (site / "oma_features/viz/report/page.html").exists()
    assert sum(path.stat().st_size for path in site.rglob("*.safetensors")) < 40e6
    code = """
import sys
sys.path.insert(0, sys.argv[1])
import oma_features as oma
from oma_features.training.recipes import shipped_recipes
assert oma.__file__.startswith(sys.argv[1])
print(oma.LANet().checkpoint.name, sorted(shipped_recipes()))
"""
    recipes = sorted(path.stem for path in ROOT.glob("*s/*/*.toml") if path.parts[-3] != "examples")
    assert run_python(code, site).stdout == f"lanet.oma {recipes}\n"


@pytest.mark.pitfall(24)
def test_defaults_and_all_weights_in_the_wheel_are_permissive(site, cli):
    records = describe_models()
    defaults = [
        record for record in records if record["default"] and record["name"] != "ufm.refine"
    ]  # It has no other.
    assert {record["licence"] for record in defaults} <= {"Apache-2.0", "BSD-3-Clause", "MIT"}
    own = {
        f"{r['name']}.safetensors" for r in records if (r["trained_by"], r["licence"]) == ("oma_features", "Apache-2.0")
    }
    assert {path.name for path in site.rglob("*") if path.suffix in (".safetensors", ".pth", ".pt", ".ckpt")} <= own
    rows = {line.split()[0]: line for line in cli("models")[1].splitlines()}
    assert all(record["licence"] in rows[record["name"]] for record in records)
    for name in ("superpoint.magicleap", "superpoint.transformers", "lightglue.superpoint", "ufm.refine"):
        assert "non-commercial" in rows[name]


def test_listing_models_imports_no_library_that_they_wrap():
    code = (
        "import sys, oma_features as oma; print(oma.list_models('xf*'), {'kornia', 'transformers'} & set(sys.modules))"
    )
    assert run_python(code).stdout == "['xfeat'] set()\n"


@pytest.mark.pitfall(26, 27)
def test_all_models_run_from_the_wheel_in_one_process_in_either_order_and_change_nothing(site):
    code = """
import dataclasses, json
sys.path.insert(0, sys.argv[1])
sys.modules["torchvision"] = None
forbidden |= {"os.fork", "os.posix_spawn", "subprocess.Popen"}
import oma_features as oma
from oma_features.zoo.registry import families, model_class
assert oma.__file__.startswith(sys.argv[1])

image = cv2.resize(numpy.random.default_rng(0).integers(0, 256, (16, 16, 3), numpy.uint8), (64, 64))
sift = oma.SIFT().extract(image)
results = {}
for family in [name for name in families() if name != "ufm"][:: int(sys.argv[2])]:  # That one is not on PyPI.
    cls = model_class(family)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = cls(pretrained=False, **cls.checkpoints[0].config).eval()
    features = dataclasses.replace(sift, checkpoint=model.config.get("fits", ["sift"])[0], weights_hash="")
    if cls.kind in ("extractor", "descriptor"):
        result = model.describe(image, features.keypoints).descriptors
    elif cls.kind == "segmenter":
        result = model.encode(image)[-1]
    else:
        result = model.match(*[features if cls.kind == "matcher" else image] * 2).scores
    results[family] = model.fingerprint(), str(result.device), result.flatten()[:50].tolist()
assert_unchanged()
print(json.dumps(results))
"""
    forwards, backwards = (run_python(WATCH + code, site, step) for step in (1, -1))
    assert forwards.stderr == backwards.stderr == ""
    assert json.loads(forwards.stdout) == json.loads(backwards.stdout)
    assert {device for _, device, _ in json.loads(forwards.stdout).values()} == {"cpu"}


def test_the_example_package_adds_a_model_with_the_fast_path(tmp_path, rendered):
    install = ["install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", tmp_path]
    subprocess.run([sys.executable, "-m", "pip", *install, ROOT / "examples" / "oma-harris"], check=True)
    code = """
import sys, torch, oma_features as oma

assert "harris" in oma.list_models()
square = torch.zeros(1, 50, 60)
square[:, 10:30, 20:45] = 1
found = oma.load("harris").detect(square, max_keypoints=4).keypoints
assert sorted(found.tolist()) == [[20, 10], [20, 29], [44, 10], [44, 29]], found
fast = oma.load("harris", precision="bfloat16").accelerated().gradients
print(type(fast).__name__, fast.conv.weight.dtype)
print(oma.verify(oma.match(*sys.argv[1:], extractor="harris+lanet.oma-small", refine=False)).num_inliers)
"""
    fast, inliers = run_python(code, *rendered.paths[:2], PYTHONPATH=str(tmp_path)).stdout.splitlines()
    assert fast == "FusedBlock torch.bfloat16"
    assert int(inliers) > 100


def test_the_page_on_adding_a_model_prints_what_it_says(image, capsys):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "adding-a-model.md").read_text(), re.DOTALL))
    exec(code, names := {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^# (.*)", code, re.MULTILINE)
    assert names["model"].extract(image, max_keypoints=9).descriptors.shape == (9, 128)
