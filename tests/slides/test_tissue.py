"""The rules that tell tissue from glass, ink and borders."""

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.support import DATA, glass, needs_data, tissue
from wsi_features.base.errors import UnitError
from wsi_features.slides.readers import open_slide
from wsi_features.slides.tissue.overview import Overview
from wsi_features.slides.tissue.rules import find_tissue
from wsi_features.slides.tissue.search import Search
from wsi_features.slides.tissue.tiling import Tiling, tile


def segment(pixels, mpp=8):
    shape = pixels.shape[:2]
    return find_tissue(Overview(pixels, np.ones(shape, bool), np.zeros(shape, bool), 1), mpp)


def noisy(pixels, amount=1.0):
    noise = np.random.default_rng(0).normal(0, amount, (*pixels.shape[:2], 1))
    return np.clip(pixels + noise, 0, 255).astype(np.uint8)


def fat():
    pixels = glass(200, 200)
    membrane = (232, 212, 226)
    pixels[::11] = membrane
    pixels[:, ::11] = membrane
    return pixels


@pytest.mark.parametrize(
    "stain",
    [
        tissue(200, 200),
        fat(),
        noisy(np.full((200, 200, 3), (236, 220, 231)), 2),
        noisy(np.full((200, 200, 3), (208, 208, 221)), 6),
        noisy(np.full((200, 200, 3), (150, 110, 70)), 8),
        noisy(np.full((200, 200, 3), (70, 45, 115)), 8),
        noisy(np.full((200, 200, 3), (70, 130, 200)), 14),
    ],
    ids=["h&e", "fat", "pale", "counterstain", "dab", "lymphoid", "trichrome"],
)
def test_tissue_is_kept(stain):
    pixels = noisy(glass(500, 400))
    pixels[100:300, 100:300] = stain

    mask = segment(pixels)

    assert mask[105:295, 105:295].mean() > 0.97
    assert mask.sum() < 210**2  # the square, and a margin of 5 pixels at most


@pytest.mark.parametrize(
    "colour",
    [
        (30, 60, 190),
        (120, 170, 235),
        (20, 130, 70),
        (25, 25, 30),
        (215, 30, 40),
        (0, 0, 0),
        (150, 150, 150),
        (255, 255, 255),
    ],
    ids=["blue", "pale blue", "green", "black", "red", "border", "grey border", "filler"],
)
def test_ink_and_borders_are_left_out(colour):
    pixels = glass(500, 400)
    pixels[150:250, 100:200] = tissue(100, 100)
    cv2.circle(pixels, (150, 200), 110, colour, 24, cv2.LINE_AA)
    pixels[:, 450:] = colour

    mask = segment(noisy(pixels))

    assert mask[150:250, 100:200].all()
    assert mask.sum() < 106**2  # the square, and a margin of 3 pixels at most


@pytest.mark.parametrize("tint", [(242, 242, 242), (255, 255, 255), (205, 205, 210), (240, 235, 218)])
def test_blank_glass_with_dust_and_shading_is_empty_but_a_tiny_biopsy_is_found(tint):
    pixels = noisy(np.ones((400, 500, 1)) * tint * np.linspace(0.96, 1, 500)[:, None])
    pixels[50:53, 60:63] = 90
    cv2.line(pixels, (0, 380), (499, 370), np.multiply(tint, 0.7).tolist(), 2)
    assert not segment(pixels).any()

    pixels[200:212, 200:212] = tissue(12, 12)
    assert segment(pixels)[200:212, 200:212].all()


@needs_data
@pytest.mark.parametrize(
    ("name", "mpp", "inside", "outside"),
    [
        (
            "Rat-Kidney_PanCytokeratin.jpg",
            10,
            [(600, 100), (1000, 400), (400, 330), (120, 350)],
            [(60, 60), (1080, 680)],
        ),
        ("Rat-Kidney_HE.jpg", 10, [(600, 100), (100, 400)], [(60, 60), (1120, 740)]),
        ("Izd2-29-041-w35_HE.jpg", 3.5, [(450, 350), (830, 400), (150, 620)], []),
        ("tcga-green-pen.png", 4, [(130, 130), (600, 300), (60, 370)], [(380, 100), (300, 260), (210, 560)]),
        ("wsi-blue-pen.png", 32, [(100, 40), (20, 70)], [(160, 68), (152, 118), (160, 30)]),
    ],
)
def test_real_thumbnails(name, mpp, inside, outside):
    mask = segment(np.array(Image.open(DATA / "thumbnails" / name).convert("RGB")), mpp)
    for x, y in inside:
        assert mask[y, x]
    for x, y in outside:
        assert not mask[y, x]


@needs_data
@pytest.mark.parametrize(
    ("name", "mpp", "counts", "points"),
    [
        ("1065626.svs", 0.5026, (15, 50), [(7900, 7250), (8500, 7500), (4800, 6350), (4200, 6900), (2900, 1900)]),
        ("CMU-1-Small-Region.svs", 0.499, (45, 65), [(1100, 1500), (300, 1080), (1700, 2600)]),
        ("tcga-cr-7395-01a-01-ts1.svs", 0.25, (42, 54), [(400, 1500), (3300, 200), (3500, 3300)]),
    ],
)
def test_real_slides(name, mpp, counts, points):
    with open_slide(DATA / "slides" / name) as slide:
        grid = tile(slide, mpp, Tiling(), Search().run(slide, mpp)).grid

    fewest, most = counts
    assert fewest <= len(grid.coords) <= most
    for point in points:
        covers_point = ((grid.coords <= point) & (grid.coords + grid.footprint > point)).all(axis=1)
        assert covers_point.any()


@needs_data
def test_fluorescence_is_refused():
    with (
        open_slide(DATA / "slides" / "test3-TRITC 2 (560).ndpi") as slide,
        pytest.raises(UnitError, match="fluorescence"),
    ):
        Search().run(slide, 0.228)


def test_the_slides_edge_is_left_out_but_brown_tissue_beside_it_is_kept():
    pixels = glass(900, 400)
    pixels[:30] = np.linspace((140, 137, 125), (225, 220, 205), 30)[:, None]
    pixels[35:95, 100:700] = noisy(np.full((60, 600, 3), (170, 150, 130)), 10)
    edge_at_top = noisy(pixels)
    edge_at_right = edge_at_top.swapaxes(0, 1)[:, ::-1].copy()

    upright = segment(edge_at_top)
    turned_back = segment(edge_at_right)[:, ::-1].T

    for mask in (upright, turned_back):
        assert not mask[:30].any()
        assert mask[40:90, 110:690].mean() > 0.98


def test_sparse_cells_are_kept():
    pixels = glass(600, 600)
    ys, xs = np.random.default_rng(0).integers(50, 550, (2, 600))
    for x, y in zip(xs, ys, strict=True):
        pixels[y : y + 2, x : x + 3] = (110, 150, 190)

    mask = segment(pixels)

    assert mask[ys, xs].all()
    assert not mask[:30].any()


@needs_data
def test_a_real_red_pen_is_left_out_and_the_second_edition_is_as_it_was():
    pixels = np.array(Image.open(DATA.parent / "cases/red_pen.png").convert("RGB"))
    red, green, blue = np.moveaxis(pixels.astype(int), 2, 0)
    is_red = (red - green > 70) & (red - blue > 45)

    mask = segment(pixels, 32)
    assert mask[is_red].mean() < 0.1
    assert mask[225:255, 20:120].mean() > 0.95

    # The second edition took most of this pen for tissue, and must still, for the folders that began under it.
    everywhere = np.ones(red.shape, bool)
    by_second_edition = find_tissue(Overview(pixels, everywhere, ~everywhere, 1), 32, 2)
    assert by_second_edition[is_red].mean() == pytest.approx(0.6415, 1e-3)
