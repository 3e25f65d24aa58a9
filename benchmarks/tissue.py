"""How much pen and how much tissue the tissue search keeps, beside Otsu's threshold on saturation.

--pen is a folder with the thumbnails and resized annotations of MSKCC-Computational-Pathology/PenAnnotationExtractor.
Some of those with black pen are used again, with other pens drawn on them, in other stains, and in other light.
"""

import sys

import cv2
import numpy as np
from PIL import Image

from benchmarks.measure import print_table
from wsi_features.slides.tissue.overview import Overview
from wsi_features.slides.tissue.rules import find_tissue

_MPP = 25
_HAEMATOXYLIN = (0.65, 0.70, 0.29)
_EOSIN = (0.16, 0.87, 0.46)
_PENS = {"red": (225, 45, 60), "pale red": (240, 110, 120), "orange": (245, 130, 40), "green": (40, 150, 90)}
_PENS |= {"blue": (40, 90, 210), "violet": (110, 40, 170)}
# The optical densities that take the place of haematoxylin's and eosin's.
_STAINS = {
    "lymph node": ((1.3, 1.6, 0.7), (0.9, 1.3, 0.6)),
    "DAB": ((0.6, 1.2, 1.7), (0.3, 0.6, 0.9)),
    "melanin": ((1.5, 2.0, 2.4), (0.5, 1.1, 0.9)),
    "trichrome": ((0.9, 0.6, 0.2), (1.0, 0.6, 0.2)),
    "light green": ((0.8, 0.4, 0.5), (0.9, 0.25, 0.55)),
}
_LIGHTS = {"warm light": (1, 0.94, 0.8), "cold light": (0.84, 0.93, 1), "dim light": (0.62, 0.62, 0.64)}


def by_rules(pixels, **options):
    shape = pixels.shape[:2]
    return find_tissue(Overview(pixels, np.ones(shape, bool), np.zeros(shape, bool), 1), _MPP, **options)


def by_otsu(pixels):
    saturation = cv2.medianBlur(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV)[..., 1], 7)
    return cv2.threshold(saturation, 0, 1, cv2.THRESH_OTSU)[1] > 0


def _opened(mask):
    return cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, np.ones((5, 5), np.uint8)) > 0


def _with_pen(pixels, colour, seed):
    """An ellipse 0.4 to 0.9 mm wide, out of focus and uneven. Returns the picture and the stroke."""
    random = np.random.default_rng(seed)
    height, width = pixels.shape[:2]
    stroke = np.zeros((height, width), np.float32)
    axes = (int(width * random.uniform(0.2, 0.45)), height // 3)
    cv2.ellipse(stroke, (width // 2, height // 2), axes, random.uniform(0, 40), 0, 330, 1, int(random.integers(16, 36)))
    amount = cv2.GaussianBlur(stroke, (0, 0), 2) * cv2.resize(random.uniform(0.8, 1.1, (12, 12)), (width, height))
    return (pixels * (np.array(colour) / 255) ** amount[..., None]).astype(np.uint8), stroke > 0


def _restained(pixels, stains):
    density = -np.log(np.clip(pixels / 243, 1 / 243, 1))
    amounts = np.maximum(density @ np.linalg.pinv([_HAEMATOXYLIN, _EOSIN]), 0)
    return (243 * np.exp(-amounts @ np.array(stains))).astype(np.uint8)


def cases(folder, every=1):
    """Each is a kind, a picture, its ink (under other light, its glass too), and its outlined tissue."""
    for number, path in enumerate(sorted(folder.glob("thumbnail_*.jpg"))[::every]):
        pixels = np.array(Image.open(path).convert("RGB"))
        label = Image.open(folder / f"labels_rs_{path.stem[-5:]}.png").convert("RGB").resize(pixels.shape[1::-1])
        outlined = np.array(label)[..., 0].astype(int) - np.array(label)[..., 1] > 128
        red, green, blue = pixels.transpose(2, 0, 1).astype(int)
        black = _opened(pixels.max(axis=2) < 100)
        cool = _opened((blue - red > 70) | (green - red > 25))
        if cool.sum() > 500:
            yield "real blue or green pen", pixels, cool, outlined
            continue
        yield "real black pen", pixels, black, outlined
        if number % 2:
            continue
        clean = cv2.dilate(black.view(np.uint8), np.ones((21, 21), np.uint8)) == 0
        for name, colour in _PENS.items():
            picture, stroke = _with_pen(pixels, colour, number)
            clear = cv2.dilate(stroke.view(np.uint8), np.ones((15, 15), np.uint8)) == 0
            yield f"drawn {name} pen", picture, stroke & clean, outlined & clear
        # Without the pen, which would take the stain too.
        bare = np.where(clean[..., None], pixels, 243).astype(np.uint8)
        for name, stains in _STAINS.items():
            yield f"restained: {name}", _restained(bare, stains), None, outlined & clean
        for name, light in _LIGHTS.items():
            glass = (pixels.min(axis=2) > 232) & ~by_rules(pixels) & clean
            yield (
                name,
                np.pad((pixels * light).astype(np.uint8)[:, 100:], ((0, 0), (100, 0), (0, 0)), constant_values=255),
                black | glass,
                outlined,
            )


def scores(folder, ways, every=1):
    """By kind and way: for each picture, the shares kept of its ink and of its tissue."""
    results = {}
    for kind, pixels, unwanted, outlined in cases(folder, every):
        for name, way in ways.items():
            kept = way(pixels)
            ink_kept = np.nan if unwanted is None else kept[unwanted].mean()
            tissue_kept = kept[outlined].mean()
            results.setdefault(kind, {}).setdefault(name, []).append((ink_kept, tissue_kept))
    return results


def tissue(root, arguments):
    if not arguments.pen:
        print("The suite `tissue` needs --pen.", file=sys.stderr)
        return
    ways = {"ours": by_rules, "Otsu": by_otsu}
    rows = []
    for kind, by_way in scores(arguments.pen, ways).items():
        rows.append([kind, len(by_way["ours"])])
        for unwanted, wanted in (np.transpose(shares) for shares in by_way.values()):
            rows[-1].append("" if np.isnan(unwanted[0]) else f"{np.median(unwanted):.0%} ({unwanted.max():.0%})")
            rows[-1].append(f"{np.median(wanted):.0%} ({wanted.min():.0%})")
    header = ["", "Slides", "Ink kept", "Tissue kept", "Otsu: ink kept", "Otsu: tissue kept"]
    print_table("Tissue: the median, and the worst slide", header, rows)
