"""Thinning tracks, and checking a mapper's result."""

from dataclasses import replace

import numpy as np
import pycolmap
import pytest

from oma_features.colmap.cameras import make_views
from oma_features.colmap.database import VerifiedPair
from oma_features.colmap.mapping import Mapper, agreement, without_adrift
from oma_features.colmap.native import quiet_colmap
from oma_features.core.photos import read_photos
from oma_features.pipelines.matching import collected
from oma_features.pipelines.settings import Settings
from oma_features.sfm import mapping
from oma_features.sfm.mapping import map_tracks
from oma_features.sfm.pairs import PairChooser
from oma_features.sfm.thinning import GRID, PER_CELL, PER_PAIR, cells_of, thinned
from oma_features.sfm.tracks import build_tracks
from oma_features.sfm.view_graph import build_view_graph
from tests.helpers import K, pose_errors


def test_thinning_keeps_long_tracks_every_cell_and_weak_pairs():
    xy, every = np.random.default_rng(0).uniform(0, 500, (3000, 2)), np.arange(3000).repeat(2).reshape(-1, 2)
    left, few = every[xy[:, 0] < 250], every[xy[:, 0] > 260][:40]
    pairs = [VerifiedPair(i, j, rows, np.eye(3)) for i, j, rows in [(0, 1, every), (1, 2, left), (1, 3, few)]]
    kept = [pair.indices[:, 0] for pair in thinned([xy] * 4, pairs)]
    assert np.bincount(cells_of(xy)[kept[0]], minlength=GRID**2).min() >= PER_CELL
    assert len(kept[0]) < 4 * GRID**2 * PER_CELL
    assert len(kept[1]) >= PER_PAIR
    assert len(kept[2]) == 40
    assert set(kept[1]) | set(kept[2]) <= set(kept[0])


@pytest.fixture(scope="module")
def matched(rendered):
    photos = read_photos(rendered.images, None)[0]
    with quiet_colmap(), collected(photos, {}, Settings.resolve({"progress": False}), None) as collection:
        views = make_views(photos, K)
        return views, build_tracks(collection, build_view_graph(collection, views, PairChooser("exhaustive", []), 0))


def mapped(views, tracks, folder, method="auto"):
    with quiet_colmap():
        mapper = Mapper(method, True, 1.0, 1, 0)
        return map_tracks(tracks, views, mapper, folder / "db", linked=6, guessed_sharing=False, progress=False)


def worst_error(attempt, rendered):
    return pose_errors(
        {i.name: i.cam_from_world().matrix() for i in attempt.models[0].images.values()}, rendered.poses
    ).max()


def test_the_model_has_all_points_and_no_false_pair(matched, rendered, tmp_path):
    views, tracks = matched
    false = replace(tracks.pairs[-1], indices=np.column_stack([np.arange(80), np.arange(80)[::-1] + 100]))
    attempt = mapped(views, replace(tracks, pairs=[*tracks.pairs[:-1], false]), tmp_path)
    assert (attempt.mapper.method, attempt.posed) == ("incremental", 6)
    assert attempt.models[0].num_points3D() > 0.85 * (tracks.lengths() > 2).sum()
    assert attempt.shares[-1] < 0.2 < 0.9 < attempt.shares[:5].min()
    with pycolmap.Database.open(tmp_path / "db") as database:
        assert database.num_verified_image_pairs() == (attempt.shares > 0.3).sum() < len(tracks.pairs)
    assert worst_error(attempt, rendered) < 0.2


def test_auto_turns_to_the_global_mapper_when_a_camera_is_misplaced(matched, rendered, tmp_path, monkeypatch):
    run = Mapper.run

    def misplacing(self, *arguments):
        models = run(self, *arguments)
        if self.method == "incremental":
            nudge = pycolmap.Rigid3d(pycolmap.Rotation3d(np.array([0.05, 0, 0])), np.zeros(3))
            models[0].frame(3).rig_from_world = nudge * models[0].frame(3).rig_from_world
        return models

    monkeypatch.setattr(Mapper, "run", misplacing)
    attempt = mapped(*matched, tmp_path)
    assert attempt.mapper.method == "global"
    assert worst_error(attempt, rendered) < 0.2
    assert agreement(attempt.models, matched[1].pairs[:5], 1.0).min() > 0.9


def test_a_camera_that_no_points_hold_gets_no_pose(matched, tmp_path):
    model = mapped(*matched, tmp_path).models[0]
    for row in model.image(6).get_observation_point2D_idxs()[2:]:
        model.delete_observation(6, row)
    assert sorted(without_adrift([model])[0].reg_image_ids()) == [1, 2, 3, 4, 5]


def test_a_retry_that_fails_keeps_the_first_model(matched, rendered, tmp_path, monkeypatch):
    run = Mapper.run
    monkeypatch.setattr(mapping, "GOOD_SHARE", 2)
    monkeypatch.setattr(Mapper, "run", lambda self, *rest: [][0] if self.method == "global" else run(self, *rest))
    assert worst_error(mapped(*matched, tmp_path), rendered) < 0.2


def test_a_small_scene_beside_a_large_one_is_mapped_too(matched, tmp_path):
    views, tracks = matched
    apart = replace(tracks, pairs=[pair for pair in tracks.pairs if (pair.image0 < 4) == (pair.image1 < 4)])
    with quiet_colmap():
        mapper = Mapper("auto", True, 1.0, 1, 0)
        attempt = map_tracks(apart, views, mapper, tmp_path / "db", linked=4, guessed_sharing=False, progress=False)
    assert [model.num_reg_images() for model in attempt.models] == [4, 2]
