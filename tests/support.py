"""Making slides and bags, and running the product."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import openslide
import psutil
import pytest
import tifffile
import torch
from PIL import Image

import wsi_features
from tests.forks import Command

ROOT = Path(__file__).parents[1]
DATA = ROOT.parent / "shared" / "data"
IN_CI = os.environ.get("CI") == "true"
needs_data = pytest.mark.skipif(not DATA.is_dir() and not IN_CI, reason="the real slides are not here")


def model(function):
    """Name one of the test encoders, as --encoder takes it."""
    return f"{ROOT / 'tests' / 'models.py'}:{function}"


def tissue(width, height, seed=0):
    random = np.random.default_rng(seed)
    coarse = random.integers((150, 60, 130), (240, 150, 210), (height // 6 + 1, width // 6 + 1, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((width, height), Image.BILINEAR))


def glass(width, height):
    return np.full((height, width, 3), 242, np.uint8)


def section(width=1024, height=768):
    """Draw glass with a rectangle of tissue in its middle."""
    top = height // 3
    bottom = 2 * height // 3
    pixels = glass(width, height)
    pixels[top:bottom, width // 4 : 3 * width // 4] = tissue(width // 2, bottom - top)
    return pixels


def position_coded(width, height):
    """Red is x / 8 and green is y / 8, up to 2,048 pixels."""
    ys, xs = np.mgrid[:height, :width]
    return np.dstack([xs // 8, ys // 8, np.full_like(xs, 128)]).astype(np.uint8)


def write_slide(path, pixels, mpp=0.5, downsamples=(1,), tile=128, compression="jpeg", **options):
    """An Aperio slide if the name ends in .svs, else a generic tiled TIFF."""
    path.parent.mkdir(parents=True, exist_ok=True)
    is_aperio = path.suffix.lower() == ".svs"
    if is_aperio:
        options["description"] = "Aperio test" + (f"|MPP = {mpp}" if mpp else "|x = 1")
    elif mpp:
        options = {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "CENTIMETER"} | options
    image = Image.fromarray(pixels)
    with tifffile.TiffWriter(path) as tiff:
        for downsample in downsamples:
            level = image.resize((round(image.width / downsample), round(image.height / downsample)), Image.BOX)
            is_marked_reduced = downsample > 1 and not is_aperio
            tiff.write(
                np.asarray(level),
                tile=(tile, tile),
                compression=compression,
                subfiletype=1 if is_marked_reduced else 0,
                metadata=None,
                **options,
            )
    return path


def write_scn(path, pixels, corner):
    """A Leica slide, whose scan begins at `corner` of a glass of 4,096 pixels a side."""

    def image(page, width, height, view):
        return (
            f'<image><creationDate>2020-01-01T00:00:00Z</creationDate><device model="SCN400" version="1"/>'
            f'<pixels sizeX="{width}" sizeY="{height}"><dimension sizeX="{width}" sizeY="{height}" r="0" '
            f'ifd="{page}"/></pixels>'
            + '<view sizeX="{}" sizeY="{}" offsetX="{}" offsetY="{}"/>'.format(*(500 * value for value in view))
            + "<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings><illuminationSettings>"
            "<numericalAperture>0.4</numericalAperture><illuminationSource>brightfield</illuminationSource>"
            "</illuminationSettings></scanSettings></image>"
        )

    size = pixels.shape[1::-1]
    description = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="2048000" sizeY="2048000">{image(0, 256, 256, (4096, 4096, 0, 0))}'
        f"{image(1, *size, (*size, *corner))}</collection></scn>"
    )
    options = {"tile": (256, 256), "compression": "jpeg", "metadata": None, "resolutionunit": "CENTIMETER"}
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(glass(256, 256), description=description, resolution=(1250, 1250), **options)
        tiff.write(pixels, resolution=(2e4, 2e4), **options)
    return path


def write_bag(path, coords, size=64, level=0, **attributes):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as bag:
        bag["coords"] = np.array(coords, np.int64).reshape(-1, 2)
        bag["coords"].attrs.update(patch_size=size, patch_level=level, **attributes)
    return path


def columns(width, height, step=64, start=5):
    """List patch corners column by column, which is CLAM's order, and off the tile grid."""
    return [(x, y) for x in range(start, width - step, step) for y in range(start, height - step, step)]


def make_cohort(folder, sides):
    """Write square slides s0, s1... with their bags and their list, and return extract's options for them."""
    for number, side in enumerate(sides):
        write_slide(folder / f"s{number}.svs", tissue(side, side, number))
        write_bag(folder / "bags" / f"s{number}.h5", columns(side, side))
    (folder / "list.csv").write_text("slide_id\n" + "".join(f"s{number}\n" for number in range(len(sides))))
    return {"csv": folder / "list.csv", "bags": folder / "bags", "out": folder / "out"}


def damage_tile(path, index, page=0, filler=b"\0"):
    """Overwrite the second half of a tile, which lenient JPEG decoders pass over."""
    with tifffile.TiffFile(path) as tiff:
        offset = tiff.pages[page].dataoffsets[index]
        count = tiff.pages[page].databytecounts[index]
    with path.open("r+b") as file:
        file.seek(offset + count // 2)
        file.write((filler * count)[: count - count // 2])


def read_region(path, xy, level, size):
    with openslide.OpenSlide(path) as slide:
        x, y = xy
        return slide.read_region((int(x), int(y)), level, (size, size))


def extract(encoder="means", **options):
    """Extract in this process, and return the outcomes by slide."""
    outcomes = wsi_features.extract(**{"encoder": model(encoder), "backend": "eager", "device": "cpu"} | options)
    return {outcome.id: outcome for outcome in outcomes}


def as_arguments(options):
    arguments = []
    for name, value in options.items():
        arguments += [f"--{name.replace('_', '-')}", str(value)]
    return arguments


def _as_texts(arguments):
    return [str(argument) for argument in arguments]


def command(*arguments):
    return [sys.executable, "-m", "wsi_features", *_as_texts(arguments)]


def extract_arguments(options, encoder="means", **more):
    return as_arguments({"encoder": model(encoder), "backend": "eager", "device": "cpu"} | options | more)


def run(*arguments, env=None, timeout=240, cwd=None, fresh=False):
    """Run a command to its end, in a forked process.

    `fresh` starts a new interpreter instead, as does a variable that is not for the test encoders.
    """
    variables = env or {}
    environment = os.environ | variables
    if fresh or any(not name.startswith("TEST_") for name in variables):
        options = {"env": environment, "cwd": cwd, "timeout": timeout}
        return subprocess.run(command(*arguments), capture_output=True, text=True, **options)
    with contextlib.closing(Command(_as_texts(arguments), environment, cwd)) as process:
        stdout, stderr = process.communicate(timeout)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


@contextlib.contextmanager
def running(*arguments, env=None, fresh=False):
    """Start a command with its stderr joined to its stdout, and kill all its processes at the end of the block."""
    environment = os.environ | (env or {})
    if not fresh:
        with contextlib.closing(Command(_as_texts(arguments), environment, merge_output=True)) as process:
            yield process
        return
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(command(*arguments), env=environment, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while True:
        result = condition()
        if result:
            return result
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def work_files(out, suffix=""):
    # os.walk passes over a folder that a running command removes meanwhile.
    paths = []
    for folder, _, names in os.walk(out / ".work"):
        paths += [Path(folder, name) for name in names if name.endswith(suffix)]
    return paths


def assert_same_outputs(folder, reference):
    names = sorted(path.name for path in (reference / "h5_files").iterdir())
    assert names
    assert sorted(path.name for path in (folder / "h5_files").iterdir()) == names
    assert len(list((folder / "pt_files").iterdir())) == len(names)
    for name in names:
        with h5py.File(folder / "h5_files" / name) as got, h5py.File(reference / "h5_files" / name) as wanted:
            for dataset in ("features", "coords", "failed_coords"):
                np.testing.assert_array_equal(got[dataset][:], wanted[dataset][:])
            tensor = torch.load(folder / "pt_files" / f"{Path(name).stem}.pt", weights_only=True)
            np.testing.assert_array_equal(tensor.numpy(), wanted["features"][:])


def assert_clean_result(cohort, encoder="means"):
    """Check that the cohort's features are those of an undisturbed run, with nothing left over."""
    reference = cohort["out"].with_name("reference")
    extract(**cohort | {"out": reference})
    assert_same_outputs(cohort["out"] / encoder, reference / "means")
    assert work_files(cohort["out"]) == []


def relative_distance(got, wanted):
    return (np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1)).max()


def hub_file(repo, name="model.safetensors"):
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repo, name))
    except OSError:
        if IN_CI:
            raise
        pytest.skip(f"{repo} cannot be downloaded")


def peak_megabytes(*arguments, cap_gigabytes=8, timeout=200):
    """Run a command under caps on time and address space; return its exit status, output and peak memory."""
    script = (
        "import resource, subprocess, sys;"
        f"resource.setrlimit(resource.RLIMIT_DATA, ({cap_gigabytes << 30},) * 2);"
        "code = subprocess.call(sys.argv[1:]);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024); sys.exit(code)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, *command(*arguments)], capture_output=True, text=True, timeout=timeout
    )
    return result.returncode, result.stdout + result.stderr, int(result.stdout.split()[-1])


def forge_features(out, encoder, bags, columns=None, scan_mpp=None, dtype="float32", pooling=None, slide=None, **grid):
    """Write an output folder as the preset `encoder` would leave it, without .pt files.

    `bags` has each slide's features by its id, and `scan_mpp` its scanner's scale if that is not 0.5. `columns` has the
    table's cells by title, in the slides' order. If there is a `slide`, it is the file of them all.
    """
    from wsi_features.encoders.catalogue.presets import preset_of
    from wsi_features.extraction.status import SlideInputs
    from wsi_features.slides.lists.entry import Entry
    from wsi_features.slides.tissue.tiling import Tiling
    from wsi_features.store.cohort_table import CohortTable, Row
    from wsi_features.store.feature_files import Placement, write_h5
    from wsi_features.store.folder import OutputFolder
    from wsi_features.store.parts import Rows
    from wsi_features.store.recipe import Recipe

    preset = preset_of(encoder)
    folder = OutputFolder(out).encoder(encoder)
    weights = grid.pop("weights", "0" * 64)
    tiling = Tiling(**{"mpp": preset.mpp or 0.5, "patch_size": preset.patch_size or 256} | grid)
    steps = preset.preprocessing.settings()
    patches = {"grid": tiling.settings(), "transparent": "background"}
    recipe = Recipe(encoder, {"weights_sha256": weights}, steps, pooling or preset.pooling, "fp32", patches, dtype)
    folder.record(recipe, {})
    folder.record_pt(wanted=False)
    folder.h5("").parent.mkdir(exist_ok=True)

    made_from = {}
    if slide:
        inputs = SlideInputs(OutputFolder(out), Entry("", slide=slide), tiling)
        made_from = {"slide": inputs.fingerprint, "bag_origin": inputs.bag_origin(inputs.fingerprint)}
    for name, values in bags.items():
        mpp = (scan_mpp or {}).get(name, 0.5)
        positions = np.arange(len(values))
        side = round(tiling.patch_size * tiling.mpp / mpp)
        across = int(np.ceil(len(values) ** 0.5))  # the patches fill a square
        coords = np.column_stack([positions % across, positions // across]) * side
        attributes = {"patch_size": tiling.patch_size, "patch_size_level0": side, "mpp": tiling.mpp, "level0_mpp": mpp}
        with folder.h5(name).open("w+b") as file:
            placement = Placement(positions, coords, coords[:0], attributes)
            source = {"bag": name, "bag_origin": name, "slide": name} | made_from
            write_h5(file, Rows([(positions, values.astype(dtype, copy=False))]), placement, recipe, source, "")

    rows = []
    for number, name in enumerate(bags):
        cells = {title: str(values[number]) for title, values in (columns or {}).items()}
        rows.append(Row(name, str(slide) if slide else None, columns=cells))
    table = CohortTable(OutputFolder(out))
    table.update(out, rows)
    table.save()
