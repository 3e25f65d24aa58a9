"""Small made-up slides for the demo: stained blobs on glass, saved as Aperio-style JPEG pyramids."""

from functools import partial
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
import pandas as pd
import tifffile

from wsi_features.store.files import publish

_GLASS = (243, 242, 244)
_STROMA = (232, 160, 196)
_TUMOUR = (190, 120, 180)
_NUCLEUS = (84, 48, 132)
_WIDTH_MICRONS = 1024
_HEIGHT_MICRONS = 768
_SLIDES = 6


def make_cohort(folder: Path) -> Path:
    """Draw slides at two scanners' resolutions, and write their list and their patients, unless they are there."""
    rows = []
    for number in range(_SLIDES):
        path = folder / f"demo_{number + 1:02}.svs"
        tumour = number % 2 == 1
        _make_slide(path, seed=number, mpp=0.25 if number in (2, 3) else 0.5, tumour=tumour)
        rows.append({"slide_id": path.stem, "case_id": f"case_{number + 1}", "label": "tumour" if tumour else "normal"})
    slides = pd.DataFrame(rows)
    patients = slides[["case_id"]].assign(
        diagnosis=slides.label,
        age=[54, 61, 67, 49, 72, 58],
        hospital=["North"] * 4 + ["South"] * 2,
        split=["train"] * 4 + ["test"] * 2,
    )
    _write_table(folder / "patients.csv", patients)
    _write_table(folder / "slides.csv", slides)
    return folder / "slides.csv"


def _write_table(path: Path, table: pd.DataFrame) -> None:
    publish(path, lambda file: file.write(table.to_csv(index=False).encode()), replace=False)


def make_new_slide(folder: Path) -> Path:
    """Draw one more slide with a tumour, which is in no list, unless it is there."""
    path = folder / "unseen.svs"
    _make_slide(path, seed=_SLIDES, mpp=0.5, tumour=True)
    return path


def _make_slide(path: Path, *, seed: int, mpp: float, tumour: bool) -> None:
    if not path.exists():
        pixels = draw_tissue(np.random.default_rng(seed), mpp, tumour)
        publish(path, partial(write_slide, pixels=pixels, mpp=mpp))


def draw_tissue(random: np.random.Generator, mpp: float, tumour: bool) -> np.ndarray:
    """Draw a piece of stroma with scattered nuclei. A tumour is a darker focus in it, crowded with larger ones."""
    width = round(_WIDTH_MICRONS / mpp)
    height = round(_HEIGHT_MICRONS / mpp)

    def smooth_noise(microns: float) -> np.ndarray:
        coarse = random.random((round(_HEIGHT_MICRONS / microns), round(_WIDTH_MICRONS / microns)), np.float32)
        return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)

    def blob(x: float, y: float, radius: float) -> np.ndarray:
        xs = np.linspace(0, 1, width, dtype=np.float32)
        ys = np.linspace(0, 1, height, dtype=np.float32)
        distances = np.hypot(xs - np.float32(x), ys[:, None] - np.float32(y))
        return distances < radius * (0.75 + 0.5 * smooth_noise(160))

    tissue = blob(0.5, 0.5, 0.38)
    focus = blob(random.uniform(0.38, 0.62), random.uniform(0.38, 0.62), 0.17) & tissue & tumour
    kinds = tissue.astype(np.uint8)
    kinds[focus] = 2
    colours = np.array([_GLASS, _STROMA, _TUMOUR], np.uint8)[kinds]
    texture = (np.clip(smooth_noise(6), 0, 1) * 36 * tissue).astype(np.uint8)
    pixels = cv2.add(colours, cv2.merge([texture] * 3))
    for x, y, size, angle, chance in random.random((14_000, 5)):
        centre = (int(x * width), int(y * height))
        crowded = focus[centre[::-1]]
        if crowded or (tissue[centre[::-1]] and chance < 0.12):
            radius = (3 + 3 * size if crowded else 2 + size) / mpp
            axes = (round(radius * 1.3), round(radius * 0.8))
            cv2.ellipse(pixels, centre, axes, angle * 180, 0, 360, _NUCLEUS, -1, cv2.LINE_AA)
    return pixels


def write_slide(file: BinaryIO, pixels: np.ndarray, mpp: float) -> None:
    description = f"Aperio-compatible drawing by wsi-features|AppMag = {10 / mpp:g}|MPP = {mpp}"
    with tifffile.TiffWriter(file) as tiff:
        for shrink in (1, 4):
            level = cv2.resize(pixels, None, fx=1 / shrink, fy=1 / shrink, interpolation=cv2.INTER_AREA)
            tiff.write(level, tile=(256, 256), compression="jpeg", description=description, metadata=None)
