import pickle
from itertools import islice

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import oma_features as oma
from oma_features.core.images import load_picture
from oma_features.core.video import read_frames
from oma_features.objects.masks import MaskTracker
from oma_features.objects.outlines import Outline, Window, carried, corners_of
from oma_features.objects.prompts import Prompt
from oma_features.objects.sam2 import SAM2
from oma_features.zoo.checkpoints import locate


@pytest.fixture(scope="module")
def file():
    try:
        return locate(SAM2.checkpoints[0])
    except oma.WeightsError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def model(file):
    return MaskTracker().model


@pytest.fixture
def tracker(model):
    return MaskTracker(model)


@pytest.fixture(scope="module")
def car(data):
    """Pictures and their hand-made masks."""
    folder = data / "videos" / "davis-car-shadow"
    pictures = [frame.picture for frame in islice(read_frames(folder / "video.mp4"), 16)]
    return pictures, [np.array(Image.open(path)) > 127 for path in sorted(folder.glob("masks/*.png"))[:16]]


def iou(mask, truth):
    assert (mask.dtype, mask.shape) == (bool, truth.shape)
    return (mask & truth).sum() / (mask | truth).sum()


def scene(x, finger=False):
    """A striped disc at `x` on a mottled wall, and the mask of what shows of it."""
    wall = cv2.resize(np.random.default_rng(0).integers(60, 110, (24, 32, 3), np.uint8), (320, 240))
    rows, columns = np.mgrid[:240, :320]
    mask = np.hypot(columns - x, rows - 120) < 45
    wall[mask] = np.where(((columns - x + rows) // 9 % 2)[mask, None], (240, 200, 30), (30, 60, 220))
    if finger:
        covered = (abs(rows - 120) < 8) & (columns > x)
        wall[covered], mask[covered] = (200, 130, 110), False
    return load_picture(wall), mask


def test_a_real_video_is_followed_from_a_late_prompt_and_after_a_stop(tracker, model, car):
    pictures, truths = car
    assert not tracker.add(pictures[0]).any()
    assert (tracker.add(pictures[1], Prompt(truths[1])) == truths[1]).all()
    masks = [tracker.add(picture) for picture in pictures[2:12]]
    assert min(map(iou, masks, truths[2:])) > 0.92
    resumed = MaskTracker(model)
    resumed.add(pictures[1], Prompt(truths[1]))
    assert (resumed.add(pictures[11], Prompt(masks[-1])) == masks[-1]).all()
    assert min(map(iou, map(resumed.add, pictures[12:]), truths[12:])) > 0.92


def test_boxes_and_clicks_are_in_image_pixels_whatever_the_working_size(model, car):
    pictures, truths = car
    small = [load_picture(picture.pixels, max_size=500) for picture in pictures[:4]]
    for prompt in (Prompt(box=corners_of(truths[0]).ravel()), Prompt(clicks=np.argwhere(truths[0]).mean(0)[::-1])):
        tracker = MaskTracker(model)
        assert iou(tracker.add(small[0], prompt), truths[0]) > 0.9
    assert iou(tracker.add(small[3]), truths[3]) > 0.9


@pytest.mark.pitfall(17)
def test_later_clicks_take_a_finger_out_for_good(tracker):
    picture, truth = scene(150, finger=True)
    tracker.add(picture, Prompt(scene(150)[1]))
    finger = np.s_[115:126, 158:190]
    assert tracker.add(picture)[finger].all()
    corrected = tracker.add(picture, Prompt(clicks=(130, 120), negative_clicks=[(162, 120), (184, 120)]))
    assert iou(corrected, truth) > 0.93
    assert not corrected[finger].any()
    assert iou(tracker.add(scene(110, finger=True)[0]), scene(110, finger=True)[1]) > 0.93


@pytest.mark.pitfall(17)
def test_a_lost_object_is_noticed_and_found_elsewhere(tracker):
    tracker.add(scene(70)[0], Prompt(scene(70)[1]))
    for picture in (scene(-99)[0], scene(-99)[0], load_picture(np.zeros((240, 320), np.uint8))):
        assert not tracker.add(picture).any()
    for x in (250, 246, 90):
        assert iou(tracker.add(scene(x)[0]), scene(x)[1]) > 0.95


@pytest.mark.pitfall(17)
def test_a_mask_that_floods_the_frame_counts_as_lost(tracker, monkeypatch):
    tracker.add(scene(70)[0], Prompt(scene(70)[1]))
    segment = SAM2.segment

    def flooding(*arguments):
        return [s._replace(logits=np.full_like(s.logits, 20), quality=1, presence=1) for s in segment(*arguments)]

    with monkeypatch.context() as patch:
        patch.setattr(SAM2, "segment", flooding)
        assert not tracker.add(scene(-99)[0]).any()
    assert iou(tracker.add(scene(250)[0]), scene(250)[1]) > 0.95


@pytest.mark.pitfall(9)
def test_the_state_stops_growing_and_slow_motion_seldom_needs_the_network(tracker, monkeypatch):
    calls, encode, sizes = [], SAM2.encode, []
    monkeypatch.setattr(SAM2, "encode", lambda *arguments: calls.append(1) or encode(*arguments))
    for x in range(100, 160):
        picture, truth = scene(x)
        assert iou(tracker.add(picture, Prompt(truth) if x in (100, 101, 125, 126) else None), truth) > 0.95
        sizes.append(len(pickle.dumps(vars(tracker) | {"model": None})))
    assert max(sizes[25:]) < 1.01 * max(sizes[:25])
    assert len(calls) < 20


def test_flow_and_colour_carry_a_mask_without_bias_and_doubt_what_is_new():
    (first, mask), (second, _) = scene(150), scene(156, finger=True)
    old = Outline.of(mask, first, Window.around(corners_of(mask), first), 320)
    assert (old.mask(first) == mask).all()
    new, doubt = carried(old, old.window.square(scene(156)[0].bytes, 320))
    assert doubt < 0.1
    np.testing.assert_allclose(np.argwhere(new.mask(first)).mean(0), (120, 156), atol=0.2)
    assert carried(old, old.window.square(second.bytes, 320))[1] > doubt + 0.05
    assert carried(old, old.window.square(scene(-99)[0].bytes, 320))[1] > 1


@torch.inference_mode()
def test_the_steps_equal_transformers_own_tracking(file, car):
    from transformers import Sam2VideoConfig, Sam2VideoInferenceSession, Sam2VideoModel

    ours = SAM2.from_pretrained(file.parent)
    config = Sam2VideoConfig(
        image_size=256,
        prompt_encoder_config={"image_size": 256},
        vision_config={"backbone_feature_sizes": [[64, 64], [32, 32], [16, 16]]},
        memory_attention_rope_feat_sizes=[16, 16],
    )
    theirs = Sam2VideoModel.from_pretrained(None, config=config, state_dict=ours.net.state_dict()).eval()
    session = Sam2VideoInferenceSession(video_height=256, video_width=256, dtype=torch.float32)
    squares = [cv2.resize(picture.pixels, (256, 256)) for picture in car[0][:3]]
    mask = cv2.resize(car[1][0].view(np.uint8), (256, 256))
    session.add_mask_inputs(session.obj_id_to_idx(1), 0, torch.tensor(mask).float()[None, None])
    session.obj_with_new_inputs = [1]
    images = (np.array(squares) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    expected = [theirs(session, frame=image).pred_masks[0, 0] for image in torch.tensor(images).float().movedim(3, 1)]
    # For a given mask, transformers takes the pointer of another output token than the authors and we do.
    pointer = session.get_output(0, 0, "object_pointer").flatten()
    prompted, recent = [ours.remember(ours.encode(squares[0]), mask, pointer)], []
    for square, logits in zip(squares[1:], expected[1:], strict=True):
        maps = ours.encode(square)
        best = ours.segment(ours.recall(maps, prompted, recent))[0]
        np.testing.assert_allclose(best.logits, logits, atol=0.05)  # Their memories are rounded to bfloat16.
        shares = torch.tensor(cv2.resize(best.logits, (256, 256))).sigmoid().numpy()
        recent.insert(0, ours.remember(maps, shares, best.pointer))


@pytest.mark.pitfall(23)
def test_a_fetched_folder_works_offline(model, offline, cli, tmp_path):
    assert cli("fetch", "sam2", "--to", tmp_path / "weights")[1].strip().endswith("sam2.tiny/model.safetensors")
    offline()
    for name, fetched in {"sam2": "tiny", "sam2.large": "large", "facebook/sam2.1-hiera-small": "small"}.items():
        with pytest.raises(oma.WeightsError, match=f"`oma fetch sam2.{fetched} --to DIR`"):
            MaskTracker(name)
    assert MaskTracker(weights=tmp_path / "weights").model.fingerprint() == model.fingerprint()
    with pytest.raises(oma.WeightsError, match="holds a lanet model, not sam2"):
        MaskTracker(oma.load("lanet.oma-small").save_pretrained(tmp_path / "lanet"))


@pytest.mark.parametrize(("backbone", "millions"), [("small", 46.0), ("base-plus", 80.8), ("large", 224.4)])
def test_the_larger_networks_have_their_published_sizes(backbone, millions):
    with torch.device("meta"):
        net = SAM2(pretrained=False, backbone=backbone).net
    assert sum(parameter.numel() for parameter in net.parameters()) / 1e6 == pytest.approx(millions, abs=0.1)
    assert SAM2.convert(net.state_dict())[0] == {"backbone": backbone}


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({}, "prompt is empty"),
        ({"mask": np.zeros((240, 320), bool)}, "mask is empty"),
        ({"mask": np.ones((240, 320), bool)}, "covers the whole frame"),
        ({"mask": np.eye(50, 60)}, "is 60×50 but its image is 320×240"),
        ({"mask": np.eye(240, 320), "clicks": (3, 4)}, "one or the other"),
        ({"box": (50, 50, 20, 90)}, "no area"),
        ({"box": (50, 50, 90)}, "four numbers"),
        ({"box": (50, 50, 321, 240)}, r"box corner \(321, 240\) is outside the 320×240 frame"),
        ({"clicks": [(3, 4), (5, 240)]}, r"click \(5, 240\) is outside"),
        ({"clicks": (3, 4), "negative_clicks": (-1, 4)}, r"click \(-1, 4\) is outside"),
        ({"clicks": [(3, np.nan)]}, "pairs x, y"),
        ({"negative_clicks": (3, 4)}, "only says what the object is not"),
    ],
)
def test_a_bad_prompt_is_named(tracker, prompt, message):
    with pytest.raises(oma.InputError, match=message):
        tracker.add(scene(150)[0], Prompt(**prompt))


def test_frames_keep_their_size(tracker):
    tracker.add(scene(150)[0])
    with pytest.raises(oma.InputError, match="change size"):
        tracker.add(load_picture(np.eye(50)))
