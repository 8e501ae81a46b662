"""Each feature beside its peer, for `corners.py`.

A case is a generator. It yields our `Job` and, once that is timed, the peer's, so that the peer's model takes no part
in our memory.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

import cv2
import numpy as np
import pycolmap
import torch
from corner_inputs import HUGE, TINY, Inputs
from torch.nn import functional as F

import oma_features as oma
from oma_features.core.images import load_picture

MANY = 20_000
OWN = ("lanet.oma", "lanet.oma-small", "superpoint.oma", "kp2d.oma", "unsuperpoint.oma")


class Job(NamedTuple):
    label: str  # For ours, the input; for the peer's, its name.
    call: Callable[[], object]
    command: Callable[[], Sequence[object]] | None = None  # The arguments of `oma` for the same work.


Case = Iterator[Job]


@dataclass
class Cases:
    inputs: Inputs

    def __post_init__(self) -> None:
        self.load = cache(partial(oma.load, weights=self.inputs.weights))

    def all(self) -> dict[str, Callable[[bool], Case]]:
        return {
            **{f"`{name}`": partial(self.own_extractor, name) for name in OWN},
            "`lanet.oma` on a batch": self.batch,
            **{f"`{name}` (adapter)": partial(self.adapter, name) for name in ("sift", "aliked", "disk", "xfeat")},
            "`dinov2`": self.dinov2,
            "`nearest`": self.nearest,
            "`glue`": self.glue,
            "`lightglue` (adapter)": self.lightglue,
            "`adalam` (adapter)": self.adalam,
            "`dense`": partial(self.two_images, "dense"),
            "`match`": partial(self.two_images, "nearest"),
            "`refine`": self.refine,
            "`verify`": self.verify,
            "`extract_folder`": self.extract_folder,
            "`match_folder`": self.match_folder,
            "`reconstruct` of a video": self.video,
            "`track`": self.track,
            "`track` with `lanet.oma-small`": self.track_quickly,
            "`PoseEstimator.locate`": self.locate,
            "`transfer_keypoints`": self.transfer,
            "`pca_colours`": self.colours,
            "`evaluate_homography`": self.homographies,
            "`evaluate_object`": self.object_scores,
            "`export_onnx`": self.onnx,
            "`export_splat`": partial(self.export, "splat"),
            "`export_nerfstudio`": partial(self.export, "nerfstudio"),
            "`export_bop`": partial(self.export, "bop"),
            "The report": self.report,
            "The renderer": self.renderer,
        }

    def new(self, name: str = "out") -> Path:
        return Path(mkdtemp(dir=self.inputs.work / "scratch"), name)

    def own_extractor(self, name: str, large: bool) -> Case:
        path, count = self.inputs.pair(large)[0], MANY if large else 100
        options = "--extractor", name, "--max-keypoints", count, "--max-size", 1600
        yield Job(
            "24 MP at 1600 px, 20,000 keypoints" if large else "160×120, 100 keypoints",
            lambda: self.load(name).extract(path, None, count, 1600),
            lambda: ["extract", path, "--out", self.new("features.h5"), *options],
        )
        label, network = plain_network(name)
        yield Job(label, lambda: network(read(path, 1600)))

    def batch(self, large: bool) -> Case:
        images = torch.cat([read(path) for path in sorted(self.inputs.photos(16, 320, 240).iterdir())])
        images = images if large else images[:1]
        yield Job(f"{len(images)} of 320×240", lambda: self.load("lanet.oma")(images, max_keypoints=512))
        label, network = plain_network("lanet.oma")
        yield Job(label, partial(network, images))

    def adapter(self, name: str, large: bool) -> Case:
        images, count = read(self.inputs.pair(large)[0]), 2048 if large else 100
        pixels = (255 * images[0].permute(1, 2, 0)).round().byte().numpy().copy()
        yield Job(f"{pixels.shape[1]} px, {count} keypoints", lambda: self.load(name).extract(pixels, None, count))
        model = self.load(name)
        if name == "sift":
            (sift := model.opencv()).setNFeatures(count)
            yield Job("OpenCV", partial(sift.detectAndCompute, pixels, None))
        else:
            yield Job("kornia", partial(kornia_extractor(model, count), images))

    def dinov2(self, large: bool) -> Case:
        path, count = self.inputs.pair(large)[0], MANY if large else 100
        xy = np.random.default_rng(0).uniform(0, 1, (count, 2)) * (3999 if large else 119)
        yield Job(
            f"{'24 MP' if large else '160×120'}, {count:,} points", lambda: self.load("dinov2").describe(path, xy)
        )
        maps = stock_dinov2()
        yield Job("transformers", lambda: sampled(maps(path), count))

    def nearest(self, large: bool) -> Case:
        pair = self.inputs.features("lanet.oma-small", MANY if large else 100)
        yield Job(f"{len(pair[0]):,} keypoints", lambda: self.load("nearest").match(*pair))
        from kornia.feature import match_smnn

        yield Job("kornia's `match_smnn`", partial(match_smnn, pair[0].descriptors, pair[1].descriptors, 0.95))

    def glue(self, large: bool) -> Case:
        pair = self.inputs.features("lanet.oma-small", 4096 if large else 100)
        yield Job(f"{len(pair[0]):,} keypoints", lambda: self.load("glue").match(*pair))
        yield Job("kornia's LightGlue", self.stock_lightglue(self.inputs.features("aliked", len(pair[0]))))

    def lightglue(self, large: bool) -> Case:
        pair = self.inputs.features("aliked", 2048 if large else 100)
        yield Job(f"{len(pair[0]):,} keypoints", lambda: self.load("lightglue").match(*pair))
        yield Job("kornia", self.stock_lightglue(pair))

    def stock_lightglue(self, pair: Sequence[oma.Features]) -> Callable[[], object]:
        from oma_features.matchers.lightglue import as_batch

        return partial(self.load("lightglue.aliked").net, {f"image{i}": as_batch(each) for i, each in enumerate(pair)})

    def adalam(self, large: bool) -> Case:
        pair = self.inputs.features("lanet.oma-small", 8192 if large else 100)
        yield Job(f"{len(pair[0]):,} keypoints", lambda: self.load("adalam").match(*pair))
        from kornia.feature.adalam import AdalamFilter

        stock = AdalamFilter({"orientation_difference_threshold": None, "scale_rate_threshold": None})
        given = *(f.keypoints for f in pair), *(f.descriptors for f in pair), *(f.image_size[::-1] for f in pair)
        yield Job("kornia", partial(stock.match_and_filter, *given))

    def two_images(self, matcher: str, large: bool) -> Case:
        paths = self.inputs.pair(large)
        yield Job(
            "two of 24 MP" if large else "two of 160×120",
            partial(oma.match, *paths, matcher=matcher),
            lambda: ["match", *paths, "--matcher", matcher],
        )
        aliked, glue = kornia_extractor(self.load("aliked"), 2048), self.load("lightglue.aliked").net

        def described(path: Path) -> dict[str, torch.Tensor]:
            (found,) = aliked(images := read(path))
            return {"keypoints": found.keypoints[None], "descriptors": found.descriptors[None], "image": images}

        yield Job("ALIKED + LightGlue", lambda: glue({f"image{i}": described(path) for i, path in enumerate(paths)}))

    def refine(self, large: bool) -> Case:
        pair = self.inputs.features("lanet.oma-small", MANY if large else 100)
        matches, pictures = self.load("nearest").match(*pair), [load_picture(path) for path in self.inputs.pair(True)]
        label = f"{len(matches):,} matches, {len(pair[0]):,} keypoints"
        yield Job(label, partial(oma.refine, matches, *pictures, pair[0]))
        greys = [cv2.cvtColor(each.pixels, cv2.COLOR_RGB2GRAY) for each in pictures]
        xy = pictures[0].to_working(pair[0].keypoints.numpy())
        yield Job("OpenCV's Lucas-Kanade on the keypoints", partial(cv2.calcOpticalFlowPyrLK, *greys, xy, None))

    def verify(self, large: bool) -> Case:
        matches = self.load("nearest").match(*self.inputs.features("lanet.oma-small", MANY if large else 100))
        yield Job(f"{len(matches):,} matches", partial(oma.verify, matches))
        ends = [each.double().numpy() for each in (matches.keypoints0, matches.keypoints1)]
        camera = pycolmap.Camera.create_from_model_name(1, "SIMPLE_PINHOLE", 7200, *matches.image_size0)
        rows = np.arange(len(matches), dtype=np.uint32).repeat(2).reshape(-1, 2)
        options = pycolmap.TwoViewGeometryOptions(ransac={"max_error": 6000 / 1024})
        yield Job(
            "pycolmap", lambda: pycolmap.estimate_two_view_geometry(camera, ends[0], camera, ends[1], rows, options)
        )

    def extract_folder(self, large: bool) -> Case:
        folder = self.inputs.photos(500 if large else 2, 432, 324)
        yield Job(
            f"{500 if large else 2} of 432×324",
            lambda: oma.extract_folder(folder, self.new("features.h5"), progress=False),
            lambda: ["extract", folder, "--out", self.new("features.h5")],
        )
        yield Job("pycolmap's SIFT", partial(self.colmap_features, folder))

    def colmap_features(self, folder: Path) -> Path:
        options = pycolmap.FeatureExtractionOptions(num_threads=torch.get_num_threads())
        options.sift.first_octave, options.sift.max_num_features = 0, 2048
        pycolmap.extract_features(database := self.new("database.db"), folder, extraction_options=options)
        return database

    def match_folder(self, large: bool) -> Case:
        folder = self.inputs.photos(50 if large else 2, 432, 324)
        yield Job(
            f"{50 if large else 2} of 432×324",
            lambda: oma.match_folder(folder, self.new("matches.h5"), progress=False),
            lambda: ["match", folder, "--out", self.new("matches.h5")],
        )
        threads = {"num_threads": torch.get_num_threads()}
        yield Job("pycolmap's SIFT", lambda: pycolmap.match_exhaustive(self.colmap_features(folder), threads))

    def video(self, large: bool) -> Case:
        video, posed = self.inputs.video(count := 40, large), list[int]()
        yield Job(
            f"{count} frames of {'4K' if large else '480p'}",
            lambda: posed.append(len(oma.reconstruct(video, self.new(), progress=False).poses)),
            lambda: ["reconstruct", video, "--out", self.new()],
        )

        def by_colmap() -> None:
            (folder := self.new()).mkdir()
            for number, frame in islice(enumerate(frames_of(video)), 0, None, round(count / posed[0])):
                cv2.imwrite(folder / f"{number:06}.jpg", frame)
            threads = {"num_threads": torch.get_num_threads()}
            pycolmap.match_sequential(database := self.colmap_features(folder), threads)
            pycolmap.incremental_mapping(database, folder, folder, threads)

        yield Job("pycolmap, on about as many frames as we keep", by_colmap)

    def track(self, large: bool) -> Case:
        video, count = self.inputs.video(10 if large else 3, large), 1000 if large else 10
        xy = np.random.default_rng(0).uniform(50, 430, (count, 2))
        yield Job("10 frames of 4K, 1,000 points" if large else "3 of 480p, 10 points", partial(oma.track, video, xy))
        maps = stock_dinov2()

        def nearest() -> list[torch.Tensor]:
            tokens = [maps(frame) for frame in frames_of(video)]
            return [nearest_places(sampled(tokens[0], count), each) for each in tokens[1:]]

        yield Job("transformers, and the nearest of a map", nearest)

    def track_quickly(self, large: bool) -> Case:
        video, count = self.inputs.video(40, large), 1000 if large else 10
        xy = np.random.default_rng(0).uniform(0.1, 0.9, (count, 2)) * ((3840, 2160) if large else (640, 480))
        np.savetxt(points := self.new("points.txt"), xy)
        yield Job(
            f"40 frames of {'4K' if large else '480p'}, {count:,} points",
            partial(oma.track, video, xy, "lanet.oma-small"),
            lambda: ["track", video, "--points", points, "--out", self.new("a.csv"), "--descriptor", "lanet.oma-small"],
        )

        def lucas_kanade() -> None:
            before, places = None, xy.astype(np.float32)
            for frame in frames_of(video):
                grey = cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY)
                places = places if before is None else cv2.calcOpticalFlowPyrLK(before, grey, places, None)[0]
                before = grey

        yield Job("OpenCV's Lucas-Kanade, which finds nothing again", lucas_kanade)

    def transfer(self, large: bool) -> Case:
        paths, count = self.inputs.pair(large), 1000 if large else 10
        xy = np.random.default_rng(0).uniform(0, 1, (count, 2)) * (3999 if large else 119)
        label = f"{'24 MP' if large else '160×120'}, {count:,} points"
        yield Job(label, partial(oma.transfer_keypoints, *paths, xy))
        maps = stock_dinov2()
        yield Job(
            "transformers, and the nearest of a map",
            lambda: nearest_places(sampled(maps(paths[0]), count), maps(paths[1])),
        )

    def colours(self, large: bool) -> Case:
        paths = self.inputs.pair(large)
        yield Job("two of 24 MP" if large else "two of 160×120", partial(oma.pca_colours, paths))
        maps, size = stock_dinov2(), (6000, 4000) if large else (160, 120)

        def coloured() -> list[np.ndarray]:
            tokens = torch.cat([maps(path) for path in paths]).permute(0, 2, 3, 1)
            levels = (tokens @ torch.pca_lowrank(tokens.flatten(0, 2), 3)[2]).sigmoid()
            return [cv2.resize((255 * each).byte().numpy(), size) for each in levels]

        yield Job("transformers, and torch's PCA", coloured)

    def locate(self, large: bool) -> Case:
        (stored, path), (count, width, height) = self.inputs.pair(large), (MANY, *HUGE) if large else (100, *TINY)
        xy = np.random.default_rng(0).uniform(0.1, 0.9, (count, 2)) * (width, height)
        xyz = np.c_[xy / width - 0.5, np.ones(count)]
        K = np.array([[width, 0, width / 2], [0, width, height / 2], [0, 0, 1]])
        (estimator := oma.PoseEstimator()).add_points(stored, xy, xyz)
        yield Job(f"{'24 MP' if large else '160×120'}, {count:,} stored points", partial(estimator.locate, path, K))
        known = sampled((maps := stock_dinov2())(stored), count)

        def solve() -> object:
            places = nearest_places(known, maps(path)).numpy()
            return cv2.solvePnPRansac(xyz, np.c_[places % 160, places // 160] * width / 160, K, None)

        yield Job("transformers, and OpenCV's PnP", solve)

    def homographies(self, large: bool) -> Case:
        data = self.inputs.data / "homography" / ("" if large else "leuven")
        yield Job(
            "20 pairs" if large else "5 pairs",
            partial(oma.evaluate_homography, data, progress=False),
            lambda: ["evaluate", "homography", data],
        )

        def by_opencv() -> None:
            for first in data.rglob("1.jpg"):
                sift, paths = cv2.SIFT.create(2048), sorted(first.parent.glob("*.jpg"))
                (xy0, own), *others = (sift.detectAndCompute(cv2.imread(path, 0), None) for path in paths)
                for xy1, theirs in others:
                    matches = cv2.BFMatcher(crossCheck=True).match(own, theirs)
                    ends = np.array([(xy0[each.queryIdx].pt, xy1[each.trainIdx].pt) for each in matches])
                    cv2.findHomography(ends[:, 0], ends[:, 1], cv2.USAC_MAGSAC)

        yield Job("OpenCV's SIFT and MAGSAC", by_opencv)

    def object_scores(self, large: bool) -> Case:
        folder = self.inputs.orbit(*(500, 200_000) if large else (20, 2000))
        model, cloud = folder / "model", folder / "model/surface.ply"
        yield Job(
            "500 poses, 200,000 points" if large else "20 poses, 2,000 points",
            partial(oma.evaluate_object, folder, model, cloud=cloud),
            lambda: ["evaluate", "object", folder, "--model", model, "--cloud", cloud],
        )
        import score

        yield Job("the independent scorer", partial(score.score, model, folder / "truth", cloud))

    def onnx(self, large: bool) -> Case:
        name = "kp2d.oma" if large else "lanet.oma-small"
        yield Job(f"`{name}`", lambda: oma.export_onnx(name, self.new("model.onnx")))
        free = [dict.fromkeys((2, 3), torch.export.Dim.AUTO)]
        export = partial(torch.onnx.export, plain_network(name)[1], (torch.rand(1, 3, 64, 96),), dynamic_shapes=free)
        yield Job("torch's export of the layers alone", lambda: export(self.new("model.onnx"), verbose=False))

    def export(self, kind: str, large: bool) -> Case:
        run, images = self.inputs.scene(large)
        yield Job(
            "4 of 24 MP" if large else "8 of 432×324",
            lambda: getattr(oma, f"export_{kind}")(run, self.new(), progress=False),
            lambda: ["export", kind, run, "--out", self.new()],
        )
        threads = torch.get_num_threads()
        yield Job(
            "pycolmap's undistorter",
            lambda: pycolmap.undistort_images(self.new(), run / "sparse/0", images, num_threads=threads),
        )

    def report(self, large: bool) -> Case:
        from oma_features.core.photos import read_photos
        from oma_features.viz.report.page import write_report

        run, images = self.inputs.scene(large)
        yield Job("4 of 24 MP" if large else "8 of 432×324", partial(write_report, run, read_photos(images)[0]))
        yield Job("only decoding them, with OpenCV", lambda: [cv2.imread(path).shape for path in images.iterdir()])

    def renderer(self, large: bool) -> Case:
        import trimesh

        from oma_features.synthetic.renderer import Renderer, camera_rays
        from oma_features.synthetic.scenes import orbit, still_life

        rng, (width, height) = np.random.default_rng(0), (1600, 1200) if large else (160, 120)
        surfaces, (pose, _) = still_life(rng), orbit(2, 10, rng)
        view = np.array([[width, 0, width / 2], [0, width, height / 2], [0, 0, 1]]), pose, (width, height), 1
        yield Job(f"{width}×{height}", partial(Renderer(surfaces).render, *view))
        mesh, (origin, rays) = trimesh.util.concatenate([each.mesh for each in surfaces]), camera_rays(*view)
        origins = np.broadcast_to(origin, rays.shape)
        yield Job("trimesh's hits alone", partial(mesh.ray.intersects_location, origins, rays, multiple_hits=False))


def frames_of(video: Path) -> Iterator[np.ndarray]:
    source = cv2.VideoCapture(video, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, torch.get_num_threads()])
    while (frame := source.read()[1]) is not None:
        yield frame


def read(image: Path | np.ndarray, max_size: int = 1024) -> torch.Tensor:
    """As hloc reads an image, and then cut to whole cells."""
    pixels = cv2.imread(image, cv2.IMREAD_COLOR_RGB) if isinstance(image, Path) else image
    if (factor := max_size / max(pixels.shape)) < 1:
        pixels = cv2.resize(pixels, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
    images = torch.from_numpy(pixels).permute(2, 0, 1)[None, :, : len(pixels) // 8 * 8].contiguous()
    return images / 255


def plain_network(name: str) -> tuple[str, torch.nn.Module]:
    from plain_lanet import PlainLANet
    from speed import Plain, stock_superpoint

    if name.startswith("superpoint"):
        return "transformers", stock_superpoint().eval()
    if name.startswith("lanet"):
        return "LANet's layers run plainly", PlainLANet().eval()
    return "its layers run plainly", Plain(oma.load(name)).eval()


def kornia_extractor(model: oma.Extractor, count: int) -> Callable[[torch.Tensor], Sequence]:
    from kornia import feature

    if model.family == "disk":
        return partial(model.net, n=count, pad_if_not_divisible=True)
    if model.family == "xfeat":
        (stock := feature.XFeat(top_k=count).eval()).net.load_state_dict(model.net.state_dict())
        return stock.detectAndCompute
    (stock := feature.ALIKED("aliked-n16", count).eval()).load_state_dict(model.net.state_dict())
    return stock


def stock_dinov2() -> Callable[[Path | np.ndarray], torch.Tensor]:
    """An image's token map, of the size that ours has."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()

    def maps(path: Path | np.ndarray) -> torch.Tensor:
        rows = 40 * (images := read(path)).shape[2] // images.shape[3]
        tokens = model(F.interpolate(images, (14 * rows, 14 * 40), mode="bilinear")).last_hidden_state
        return tokens[:, 1:].mT.unflatten(2, (rows, 40))

    return maps


def sampled(maps: torch.Tensor, count: int) -> torch.Tensor:
    return F.normalize(F.grid_sample(maps, torch.rand(1, 1, count, 2) * 2 - 1, align_corners=False))[0, :, 0].T


def nearest_places(wanted: torch.Tensor, maps: torch.Tensor) -> torch.Tensor:
    places = F.normalize(F.interpolate(maps, scale_factor=4, mode="bilinear"))[0].flatten(1)
    return torch.cat([(part @ places).argmax(1) for part in wanted.split(1000)])
