import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
import trimesh

import oma_features as oma
from oma_features.formats.bop import BOPScene
from oma_features.synthetic.objects import NOWHERE, ObjectRanges, projected
from oma_features.training import bop_views
from oma_features.training.dense_objectives import MaskedFlowObjective, shrunk_truth
from oma_features.training.objects import ObjectPairs
from tests.object_sets import BOX, circling, misalignment, placed, write_bop_models, write_bop_scene

CPU, PLAIN = torch.device("cpu"), {"whole_photos": 0, "unrelated": 0, "hands": 0, "ragged": 0, "unmasked": 0}
LEFT, RIGHT, ELSEWHERE = placed(0, [0, -70, 0]), placed(10, [0, 70, 0]), placed(25, [20, 0, 0])


@pytest.fixture(scope="module")
def pbr(tmp_path_factory):
    """Two copies of one object, whose order changes in frame 1, and a new arrangement from frame 4."""
    root, cameras = tmp_path_factory.mktemp("pbr") / "set", circling(6, 16, roll_deg=70)
    places = [[LEFT, RIGHT], [RIGHT, LEFT], [LEFT, RIGHT], [LEFT, RIGHT], [ELSEWHERE], [ELSEWHERE]]
    write_bop_models(root)
    scene = write_bop_scene(root / "train_pbr/000000", dict(enumerate(zip(cameras, places, strict=True))))
    shutil.copytree(scene, root / "train_pbr/000001")
    shutil.copytree(scene, root / "test/000001")
    return root


def test_bop_pairs_have_exact_points_and_matches(pbr):
    source, rng = ObjectPairs(pbr, [64], roll_deg=0, **PLAIN), np.random.default_rng(0)
    assert source.meshes == {True: [], False: []}
    for _ in range(8):
        pair = source.pair(64, rng, False)
        off_the_box = np.abs((np.abs(pair.points[pair.masks]) - BOX / BOX.max() / 2).max(1))
        assert np.median(off_the_box) < 0.001
        assert not pair.images[~pair.masks].any()
        shown = cv2.erode(pair.visible[0].view(np.uint8), None) > 0
        assert shown.sum() > 0.2 * pair.masks[0].sum()
        there = cv2.remap(pair.images[1], pair.warps[0], None, cv2.INTER_LINEAR)
        assert misalignment(pair.images[0], there, shown) == (0, 0)
        affine = cv2.estimateAffinePartial2D(np.argwhere(shown)[:, ::-1].astype("f4"), pair.warps[0][shown])[0]
        assert abs(np.degrees(np.arctan2(affine[1, 0], affine[0, 0]))) < 25  # The cameras roll by 70° a frame.


@pytest.mark.parametrize("with_models", [True, False])
def test_a_bop_view_projects_onto_its_own_pixels(pbr, tmp_path, with_models):
    folder = pbr if with_models else shutil.copytree(pbr, tmp_path / "set", ignore=shutil.ignore_patterns("models"))
    for view in ObjectPairs(folder).scenes.draw(64, np.random.default_rng(1), False):
        assert np.abs(projected(view.points, view.projection)[view.mask] - np.argwhere(view.mask)[:, ::-1]).max() < 0.01
        assert 0.4 < np.abs(view.points[view.mask]).max() < 0.53


def test_partners_are_one_instance_within_the_angle(pbr, tmp_path):
    def partners(scene, degrees):
        found = bop_views.partners(scene, scene.instances, scene.instances[0], degrees)
        return [(row["frame"], row["index"]) for row in found]

    assert partners(BOPScene(pbr / "train_pbr/000000"), 90) == [(1, 1), (2, 0), (3, 0)]
    assert partners(BOPScene(pbr / "train_pbr/000000"), 20) == [(1, 1)]
    frames = dict(enumerate(zip(circling(3, 10), [[LEFT, RIGHT], [LEFT, RIGHT], [ELSEWHERE]], strict=True)))
    assert partners(BOPScene(write_bop_scene(tmp_path, frames, world=False)), 90) == [(1, 0)]


def test_held_back_pairs_share_no_frame_with_training(pbr, tmp_path, monkeypatch):
    cut, used = bop_views.cut, []
    monkeypatch.setattr(
        bop_views, "cut", lambda s, row, *rest: used.append((s.folder, row["frame"])) or cut(s, row, *rest)
    )
    for folder in (pbr, pbr / "train_pbr/000000"):
        source, seen = ObjectPairs(folder, [32], **PLAIN), []
        for held_back in (False, True):
            used.clear()
            source.batch(6, np.random.default_rng(0), CPU, held_back=held_back)
            seen.append(set(used))
        assert not seen[0] & seen[1]
        assert {path.parent.name for path, _ in seen[0] | seen[1]} == {"train_pbr"}


def test_the_real_background_is_neither_right_nor_wrong(pbr):
    batch = ObjectPairs(pbr, [64], **PLAIN | {"unmasked": 1}).batch(2, np.random.default_rng(0), CPU)
    background = batch.points[:, :1] == NOWHERE
    assert batch.masks.all()
    assert batch.images[:, :1][background].std() > 0.02
    assert not shrunk_truth(batch, batch.masks)[2][background].any()
    assert shrunk_truth(batch, batch.masks)[2][~background].all()

    def loss(batch, certainty):
        both = [*zip(batch.warps.chunk(2), torch.where(background, certainty, 0.0).chunk(2), strict=True)]
        return MaskedFlowObjective().losses(lambda *_: both, batch, 0)["covisibility"]

    assert loss(batch, 5.0) == loss(batch, -5.0)
    assert loss(replace(batch, known=batch.masks), 5.0) > loss(batch, 5.0)


def test_meshes_behind_links_mix_with_scenes_and_broken_ones_are_named(pbr, tmp_path, caplog):
    (meshes := tmp_path / "meshes").mkdir()
    for name in "bd":
        trimesh.creation.icosphere(2).export(meshes / f"{name}.ply")
    (meshes / "a.glb").write_bytes(b"glTF")
    (meshes / "c.obj").write_text("v 0 0 0\nv 0 0 0\nv 0 0 0\nf 1 2 3\n")
    (data := tmp_path / "data").mkdir()
    for name, target in {"meshes": meshes, "bop": pbr, "circle": data}.items():
        (data / name).symlink_to(target)
    source, rng = ObjectPairs(data, [32], made_up=0, **PLAIN), np.random.default_rng(0)
    radii = [
        np.linalg.norm(pair.points[pair.masks], axis=1) for pair in (source.pair(32, rng, False) for _ in range(12))
    ]
    assert 2 < sum(np.ptp(each) < 0.02 for each in radii) < 10
    assert "a.glb" in caplog.text
    assert "c.obj" in caplog.text


def test_bad_object_data_is_named(pbr, tmp_path):
    for message, (folder, options) in {
        "hands is a share from 0 to 1": (pbr, {"hands": 1.5}),
        "made_up is a share from 0 to 1": (pbr, {"made_up": -1}),
        "crops are a list": (pbr, {"crops": []}),
        "holds no usable mesh": (tmp_path, {}),
        "no BOP scene in a train_pbr folder": (pbr / "test", {}),
        "absent is not a folder": (tmp_path / "absent", {}),
    }.items():
        with pytest.raises(oma.InputError, match=message):
            ObjectPairs(folder, **options)
    with pytest.raises(oma.InputError, match="raise max_angle_deg"):
        bop_views.SceneViews([pbr / "train_pbr/000000"], ObjectRanges(1)).draw(32, np.random.default_rng(0), False)
