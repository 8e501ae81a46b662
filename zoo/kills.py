"""Kill commands at random moments, and check what they leave and what a rerun makes of it. For POSIX systems."""

import argparse
import json
import multiprocessing
import os
import shutil
import signal
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import numpy as np
import trimesh
from PIL import Image
from safetensors.numpy import load

import oma_features as oma
from oma_features.cli.app import main
from oma_features.colmap.reading import read_model
from oma_features.core.files import SCRATCH, sha256
from oma_features.core.video import read_frames
from oma_features.synthetic.renderer import Renderer
from oma_features.synthetic.scenes import orbit, still_life
from oma_features.synthetic.videos import painted_object, render_video
from oma_features.zoo.card import is_unedited
from oma_features.zoo.serialization import read_weights

COMMANDS = {
    "reconstruct": "reconstruct {0}/images --out out --preset fast --max-keypoints 300",
    "object": "object {0}/frames --masks {0}/masks --intrinsics {0}/film/intrinsics.txt --out out --preset fast",
    "submit": "submit kaggle2025 {0} --out out/entry.csv --preset fast --max-keypoints 300",
    "train": "train {0}/recipe.toml --data {0}/images --out out",
}
RECIPE = """
steps = 8
batch_size = 2
learning_rate = 2.5e-3
warmup_steps = 1
validate_every = 2
validation_batches = 1
model = {family = "lanet", architecture = "small"}
data = {kind = "warped-photos", crop = 64}
objective = {kind = "keypoints"}
"""
TIMED = "summary.json", "scores.md", "report.html", "history.json", "state.pt"  # They hold durations.
CHANGES = "os.rename", "os.remove", "os.mkdir", "os.rmdir"  # Python's audit events, besides opening to write.
LIMIT_S = 300

forks = multiprocessing.get_context("forkserver")
parts = "cli.app", "pipelines.reconstruction", "pipelines.scanning", "evaluation.kaggle.entry", "training.loop"
forks.set_forkserver_preload(["torch._dynamo", *(f"oma_features.{part}" for part in (*parts, "synthetic.videos"))])


def render_inputs(data: Path) -> None:
    rng, K = np.random.default_rng(1), np.array([[340, 0, 159.5], [0, 340, 119.5], [0, 0, 1]])
    renderer, names = Renderer(still_life(rng)), [f"{number}.png" for number in range(4)]
    (data / "images").mkdir(parents=True)
    for name, pose in zip(names, orbit(4, 56, rng), strict=True):
        Image.fromarray(renderer.render(K, pose, (320, 240))).save(data / "images" / name)
    shutil.copytree(data / "images", data / "test" / "still")
    rows = ["image_id,dataset,scene,image,rotation_matrix,translation_vector", *(f"{n},still,,{n},," for n in names)]
    (data / "sample_submission.csv").write_text("\n".join(rows))
    (data / "recipe.toml").write_text(RECIPE)
    film = render_video(painted_object(), data / "film", "static", 24, (256, 192))
    (data / "frames").mkdir()
    (data / "masks").mkdir()
    for number, (picture, _) in zip(range(6), read_frames(film / "video.mp4", None), strict=False):
        Image.fromarray(picture.bytes).save(data / "frames" / f"{number:06}.png")
        shutil.copy(film / "masks" / f"{number:06}.png", data / "masks")


def command_line(name: str, data: Path) -> list[str]:
    return [word.format(data) for word in f"{COMMANDS[name]} --threads 1 --device cpu".split()]


class Run:
    """`oma` in a process group of its own, in the folder `place`, which also holds its temporary folder.

    It is forked from a process that has imported everything, and calls `prepare` first.
    """

    def __init__(self, arguments: Sequence[object], place: Path, prepare: Callable[[], object] = int) -> None:
        (place / "tmp").mkdir(parents=True, exist_ok=True)
        self.place, self.start = place, time.time()
        self.log = Path(place, f"{time.monotonic_ns()}.log")
        self.process = forks.Process(target=run_oma, args=([*map(str, arguments)], place, self.log, prepare))
        self.process.start()

    def wait_for_work(self) -> None:
        """Until it has opened its store, or has scored its model. `submit` first starts a worker, which imports."""
        while self.process.is_alive():
            with suppress(FileNotFoundError):
                signs = [*self.place.glob("*/**/oma-store.sqlite-shm"), *self.place.glob("out/history.json")]
                if any(path.stat().st_mtime > self.start for path in signs):
                    return
            time.sleep(0.02)

    def send(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def end(self) -> tuple[int, str]:
        """The exit status and all that it printed."""
        self.process.join(LIMIT_S)
        if self.process.is_alive():
            self.send(signal.SIGKILL)
            raise TimeoutError(self.log.read_text())
        return self.process.exitcode, self.log.read_text()

    def finish(self) -> str:
        status, text = self.end()
        if status:
            raise RuntimeError(f"The run in {self.place} ended with {status}: {text}")
        return text


def run_oma(arguments: list[str], place: Path, log: Path, prepare: Callable[[], object]) -> None:
    os.setsid()
    os.chdir(place)
    os.environ["TMPDIR"] = tempfile.tempdir = str(place / "tmp")
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # As in a terminal.
    sys.argv = ["oma", *arguments]
    prepare()
    main()


def count_changes(fatal: int | None) -> None:
    """Print a mark before each change to `out`, and kill the process group before the one of that number."""
    done, out = 0, Path("out").resolve()

    def hear(event: str, arguments: tuple) -> None:
        nonlocal done
        changes = event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if changes and not isinstance(arguments[0], int) and Path(arguments[0]).absolute().is_relative_to(out):
            if done == fatal:
                os.killpg(0, signal.SIGKILL)
            done += os.write(2, b"\0")

    sys.addaudithook(hear)


def visible_files(out: Path) -> Iterator[Path]:
    return (p for p in sorted(out.rglob("*")) if p.is_file() and "/." not in f"/{p.relative_to(out).as_posix()}")


def results(out: Path) -> dict[str, str]:
    """The digest of each file that a repeat must give again."""
    kept = (path for path in visible_files(out) if path.name not in TIMED and "oma-store" not in path.name)
    return {str(path.relative_to(out)): sha256(path) for path in kept}


def scratch_in(place: Path) -> list[Path]:
    patterns = f"{SCRATCH}*", ".staging", ".previous", "*.partial.*", "database.db-*"
    left = {path for pattern in patterns for path in place.rglob(pattern)}
    return sorted(left | {path for path in place.glob("tmp/*") if not path.name.startswith("torchinductor")})


def read_all(out: Path, data: Path) -> int:
    """Open every file outside the hidden scratch folders with its reader, and give their number."""
    with tempfile.TemporaryDirectory() as scratch:
        # In a copy, since opening a database replays its journal, which is the rerun's job.
        files = list(visible_files(shutil.copytree(out, Path(scratch, "out")))) if out.exists() else []
        for path in files:
            read(path, data)
    return len(files)


def read(path: Path, data: Path) -> None:
    match path.suffix:
        case ".json":
            json.loads(path.read_bytes())
        case ".png" | ".jpg":
            with Image.open(path) as picture:
                picture.load()
        case ".bin":
            require(read_model(path.parent).num_points3D(), f"{path} has no points")
        case ".ply":
            trimesh.load(path)
        case ".db" | ".sqlite":
            with closing(sqlite3.connect(path)) as database:
                require(database.execute("PRAGMA integrity_check").fetchall() == [("ok",)], f"{path} is damaged")
                for (record,) in database.execute("SELECT arrays FROM records") if has_records(database) else ():
                    load(record)
        case ".sqlite-wal" | ".sqlite-shm" | ".sqlite-journal":
            pass  # They are read with their database.
        case ".safetensors" | ".pt":
            oma.load(path.parent) if path.name == "model.safetensors" else read_weights(path)
        case ".csv":
            require(not oma.validate(path, data), f"{path} is no valid entry")
        case ".html":
            require(path.read_text().rstrip().endswith("</html>"), f"{path} is cut off")
        case ".md":
            require(is_unedited(path), f"{path} is cut off")
        case _:
            raise RuntimeError(f"{path} is of no kind that these commands write")


def has_records(database: sqlite3.Connection) -> bool:
    return bool(database.execute("SELECT 1 FROM sqlite_master WHERE name = 'records'").fetchone())


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise RuntimeError(complaint)


def kill_and_rerun(name: str, data: Path, work: Path, kills: Sequence[int], seed: int) -> Counter[str]:
    """For each number in `kills`, kill that many runs in turn on one folder, and then let one finish.

    Every other folder starts with an earlier result, which must be replaced.
    """
    rng, arguments, tally = np.random.default_rng([seed, *name.encode()]), command_line(name, data), Counter[str]()
    unbroken = Run(arguments, work / "unbroken", partial(count_changes, None))
    unbroken.wait_for_work()
    start, changes = time.monotonic(), unbroken.finish().count("\0")
    seconds, expected = time.monotonic() - start, results(work / "unbroken" / "out")
    for trial, count in enumerate(kills):
        place, reach = work / str(trial), 1.0
        if trial % 2 and name != "train":
            shutil.copytree(work / "unbroken" / "out", place / "out", ignore=shutil.ignore_patterns("oma-store*"))
        while count:
            shutil.rmtree(work / "before", ignore_errors=True)
            (place / "tmp").mkdir(parents=True, exist_ok=True)
            shutil.copytree(place, work / "before")
            if writing := (tally["timed"] + tally["writing"]) % 2 == 0:
                run = Run(arguments, place, partial(count_changes, int(reach * rng.uniform(0.4, 1) * changes)))
            else:
                (run := Run(arguments, place)).wait_for_work()
                run.process.join(reach * rng.random() * seconds)
                run.send(signal.SIGKILL)
            if run.end()[0] != -signal.SIGKILL:  # A resumed run is shorter, and this one has ended first.
                run.finish()
                shutil.rmtree(place)
                (work / "before").rename(place)
                reach /= 2
                continue
            count, reach = count - 1, 1.0
            tally.update({"writing" if writing else "timed": 1, "files read": read_all(place / "out", data)})
            tally["left scratch"] += bool(left := scratch_in(place))
            folders = Counter(path.parent for path in left if path.is_dir() and path.name.startswith(SCRATCH))
            require(max(folders.values(), default=0) <= 3, f"Scratch piles up: {left}")  # One run nests three.
        Run(arguments, place).finish()
        read_all(place / "out", data)
        require(results(place / "out") == expected, f"{place} differs from an unbroken run's result")
        require(not scratch_in(place), f"Scratch outlived the rerun: {scratch_in(place)}")
        tally["equal reruns"] += 1
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a new folder, which keeps the inputs, the results and the logs")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    render_inputs(inputs := options.work.resolve() / "inputs")
    plan = {"reconstruct": [1, 2, 2, 3], "object": [1, 2, 2, 3], "submit": [2, 2, 3], "train": [1, 1, 2, 3]}
    for command, counts in plan.items():
        found = kill_and_rerun(command, inputs, inputs.with_name(command), counts, options.seed)
        print(f"{command}: {', '.join(f'{what} {number}' for what, number in sorted(found.items()))}", flush=True)
