import base64
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import oma_features as oma
from oma_features.core.photos import read_photos
from oma_features.pipelines.outputs import is_our_report, staged
from oma_features.viz.report.advice import Shot, scene_findings
from oma_features.viz.report.page import write_report
from tests.browser import find_chromium
from tests.helpers import SIZE, K, contents, motion, save_tagged
from tests.scan_sets import HEIGHT, RADIUS_PX, WIDTH, write_scan

# The folder "<" gives the first its closing tag.
ODD_NAMES = ["</script><img src=x onerror=console.error(1)>.jpg", "<!--<script>\"'&amp; $data ${x} é\u2028.jpg"]
PROBLEM = "The object was lost in <b>frames</b> 20 to 23: keep it in view."


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        if not (program := find_chromium(playwright)):
            pytest.skip("There is no Chromium: `make browser`, or name one in OMA_CHROMIUM")
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Open a folder's report. Anything in the console, and any request for something else, fails the test."""
    page, messages, requests = browser.new_page(viewport={"width": 1000, "height": 800}), [], []
    page.set_default_timeout(120_000)
    page.on("console", lambda message: messages.append(message.text))
    page.on("pageerror", lambda error: messages.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))

    def go(folder):
        page.goto((folder / "report.html").as_uri())
        return page

    yield go
    settle(page)
    others = [url for url in requests if url != page.url and not url.startswith("data:")]
    page.close()
    assert messages == others == []


def settle(page):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def decoded(url):
    return np.array(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))).astype(int)


def drawn(page, canvas):
    """A canvas as RGBA."""
    settle(page)
    return decoded(page.locator(canvas).evaluate("canvas => canvas.toDataURL()"))


def drag(page, x, y):
    page.locator("#cameras").hover(position={"x": 300, "y": 100})
    box = page.locator("#cameras").bounding_box()
    page.mouse.down()
    page.mouse.move(box["x"] + 300 + x, box["y"] + 100 + y, steps=2)
    page.mouse.up()


def embedded(folder):
    text = (folder / "report.html").read_text(encoding="utf-8")
    return json.loads(text.partition('type="application/json">')[2].partition("</script>")[0])


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scan")
    write_scan(folder, 40, 60_000, keyframe_every=5, lost=range(20, 24), interpolated=[7], problems=[PROBLEM])
    before = contents(folder)
    write_report(folder, read_photos(folder / "images")[0])
    assert contents(folder).keys() - before.keys() == {folder / "report.html"}
    return folder


@pytest.fixture(scope="module")
def troubled(rendered, tmp_path_factory):
    """Two models of three photos, all stored on their side, and two files that give no pose. Also the true poses."""
    folder = tmp_path_factory.mktemp("troubled")
    (folder / "photos/<").mkdir(parents=True)
    names = [f"{number}.jpg" for number in range(6)]
    for name, path in zip(names, rendered.paths, strict=True):
        save_tagged(np.array(Image.open(path)), folder / "photos" / name, 6)
    save_tagged(np.random.default_rng(0).integers(0, 256, (304, 400, 3), np.uint8), folder / "photos" / ODD_NAMES[0], 6)
    (folder / "photos" / ODD_NAMES[1]).touch()
    (folder / "pairs.txt").write_text("".join(f"{a}.jpg {b}.jpg\n" for a, b in ["01", "02", "12", "34", "35", "45"]))
    oma.reconstruct(folder / "photos", folder / "out", intrinsics=K, pairs=folder / "pairs.txt", max_keypoints=512)
    return folder / "out", dict(zip(names, rendered.poses.values(), strict=True))


def test_a_scan_is_described_as_it_was_made(scan):
    data = embedded(scan)
    images = data["images"]
    statuses = {n: image["status"] for n, image in enumerate(images) if image["status"] != "posed"}
    assert statuses == {7: "interpolated"} | dict.fromkeys(range(20, 24), "lost")
    assert [n for n, image in enumerate(images) if image["keyframe"]] == [0, 5, 10, 15, 25, 30, 35]
    assert [image["error_px"] for image in images[:8]] == [0.5, 3, 0.5, 0.5, 0.5, 0.5, 0.5, None]
    assert [n for n, image in enumerate(images) if image["poor_fit"]] == [1]
    assert [0, 35, 40] in data["edges"]
    assert len(data["edges"]) == data["pairs"] == 12
    loop = next(sample for sample in data["samples"] if sample["title"] == "Loop closure")
    assert [side["name"] for side in loop["sides"]] == ["000000.jpg", "000035.jpg"]
    assert images[0]["mask_share"] == pytest.approx(np.pi * RADIUS_PX**2 / (WIDTH * HEIGHT), rel=0.02)
    thumbnail = decoded(images[0]["thumbnail"])
    assert thumbnail[70:110, 100:140].mean() > 2.5 * thumbnail[:, :40].mean()


def test_the_cameras_stand_around_the_upright_cloud_and_look_at_it(scan):
    cameras = embedded(scan)["views"][0]["cameras"]
    at, ahead = (np.array([camera[key] for camera in cameras]) for key in ("at", "ahead"))
    np.testing.assert_allclose(at, -4 * ahead, atol=0.15)
    rises = 0.3 + 0.2 * np.sin(6 * np.pi * np.array([camera["image"] for camera in cameras]) / 40)
    np.testing.assert_allclose(ahead[:, 1], np.sin(rises), atol=0.01)


def test_dragging_turns_the_view(scan, visit):
    def share_of_red():
        pixels = drawn(page, "#points")
        return (pixels[..., 0] == 255).sum() / (pixels[..., 3] == 255).sum()

    page = visit(scan)
    first, cameras = drawn(page, "#points"), drawn(page, "#cameras")
    assert np.nonzero(first[..., 0])[0].mean() < np.nonzero(first[..., 2])[0].mean()  # Red is on top.
    assert 0.6 < share_of_red() < 0.85
    drag(page, 0, 250)
    assert share_of_red() > 0.9
    assert (drawn(page, "#cameras") != cameras).any()
    page.mouse.wheel(0, -100)
    settle(page)
    assert (drawn(page, "#points")[..., 3] > 0).sum() > 1.15 * (first[..., 3] > 0).sum()
    page.click("#reset")
    assert 0.6 < share_of_red() < 0.85


def test_the_timeline_chooses_frames(scan, visit):
    page = visit(scan)
    assert page.inner_text("#verdict") == "Not a good scan"
    assert PROBLEM in page.inner_text("#findings")
    width = page.locator("#timeline").bounding_box()["width"]
    page.click("#timeline", position={"x": 72 + (width - 72) * 23.5 / 40, "y": 40})
    expect(page.locator("#selected")).to_contain_text("000023.jpgStatuslost")
    for _ in range(2):
        page.keyboard.press("ArrowRight")
    expect(page.locator("#selected")).to_contain_text("000025.jpgStatusposed, keyframe")
    page.get_by_role("button", name="Loop closure").click()
    assert "000000.jpg and 000035.jpg: 40 verified matches" in page.inner_text("#sample-note")


def test_a_thousand_images_and_a_million_points(tmp_path, visit):
    write_scan(tmp_path, 1000, 1_000_000, keyframe_every=1, neighbours=12)
    write_report(tmp_path, read_photos(tmp_path / "images")[0])
    assert (tmp_path / "report.html").stat().st_size < 15e6
    assert {image for edge in embedded(tmp_path)["edges"] for image in edge[:2]} == set(range(1000))
    page = visit(tmp_path)
    assert page.inner_text("#shown") == "300,000 of 1,000,000 points"
    before = drawn(page, "#cameras")
    drag(page, 80, 0)
    assert (drawn(page, "#cameras") != before).any()


def test_failures_are_explained_and_file_names_stay_text(troubled, visit):
    page = visit(troubled[0])
    findings = page.inner_text("#findings")
    assert page.inner_text("#verdict") == "3 things to check"
    assert all(words in findings for words in ("2 separate models", "1 image could not be read", "matched no other"))
    assert sorted(page.locator("#findings button").all_text_contents()) == sorted(ODD_NAMES)
    for button in page.locator("#findings button").all():
        button.click()
        assert page.text_content("#selected h3") == button.text_content()
    assert (page.locator("script").count(), page.locator("img:not([src^='data:'])").count()) == (2, 0)
    for canvas in ("#points", "#cameras", "#timeline", "#edges", "#histogram", "#sample"):
        assert drawn(page, canvas)[..., 3].any(), canvas
    page.select_option("#model", index=1)
    points = json.loads((troubled[0] / "summary.json").read_text())["models"][1]["points"]
    assert page.inner_text("#shown") == f"{points:,} points"


def test_the_page_names_no_folder_of_the_machine(troubled):
    folder = troubled[0].parent
    assert folder.name in (troubled[0] / "summary.json").read_text()
    assert folder.name not in (troubled[0] / "report.html").read_text(encoding="utf-8")
    data = embedded(troubled[0])
    assert data["summary"]["settings"]["pairs"] == "pairs.txt"
    assert f"Cannot read {ODD_NAMES[1]}:" in "".join(image["reason"] or "" for image in data["images"])


def test_sample_matches_of_turned_photos_obey_the_true_geometry(troubled):
    samples, truth = embedded(troubled[0])["samples"], troubled[1]
    assert [sample["title"] for sample in samples] == ["Typical pair", "Strongest pair", "Weakest pair"]
    for sample in samples:
        assert decoded(sample["sides"][0]["picture"]).shape[1::-1] == SIZE
        pose = motion(*(truth[side["name"]] for side in sample["sides"]))
        F = np.linalg.inv(K).T @ np.cross(pose[:, 3], pose[:, :3], axis=0) @ np.linalg.inv(K)
        xy0, xy1 = (np.insert(np.multiply(side["xy"], SIZE) - 0.5, 2, 1, 1) for side in sample["sides"])
        lines = xy0 @ F.T
        assert np.median(np.abs((lines * xy1).sum(1)) / np.hypot(*lines[:, :2].T)) < 0.3


@pytest.mark.parametrize(
    ("change", "words"),
    [({"poor_fit": True}, "not fit"), ({"points": 20}, "fewer than 50"), ({"status": "left out"}, "got no pose")],
)
def test_a_weak_image_is_named(change, words):
    sound = Shot("a.jpg", "posed", None, 0, None, 500, 0.2, False, 3, False)
    (finding,) = scene_findings([sound, Shot(**vars(sound) | change)], [2], ())
    assert words in finding.text
    assert finding.images == [1]


def test_a_users_own_report_is_kept_and_ours_is_replaced(scan, tmp_path, caplog):
    def run():
        with staged(tmp_path) as staging:
            for name in ("summary.json", "report.html"):
                shutil.copy(scan / name, staging)
        return {path.name: is_our_report(path) for path in tmp_path.glob("*.html")}

    assert run() == run() == {"report.html": True}
    assert not caplog.text
    (tmp_path / "report.html").write_text("mine")
    assert run() == run() == {"report.html": False, "oma-report.html": True}
    assert "the report is" in caplog.text
    assert (tmp_path / "report.html").read_text() == "mine"
    (tmp_path / "report.html").unlink()
    assert run() == {"report.html": True}

    for name in ("report.html", "oma-report.html"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(oma.InputError, match="move one away"):
        run()
