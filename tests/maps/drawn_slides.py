"""Made-up slides with a dark tumour, some of which come with a drawing of it."""

import numpy as np

from tests.drawings import qupath
from tests.support import glass, tissue, write_slide

DRAWN = 6  # the slides with a lower number are drawn


def tumour_width(number):
    return 384 if number % 2 else 128


def write_study(folder, numbers):
    """Write slides, drawings and a list, and return the options that extract them.

    Each slide has 768 × 256 pixels of tissue, of which the left is the tumour. The odd ones are scanned finer.
    """
    (folder / "drawn").mkdir(parents=True, exist_ok=True)
    for number in numbers:
        right = 128 + tumour_width(number)
        pixels = glass(1024, 512)
        pixels[128:384, 128:896] = tissue(768, 256, number)
        pixels[128:384, 128:right, 1] //= 2
        scale = 1 + number % 2
        write_slide(folder / f"s{number}.svs", pixels.repeat(scale, 0).repeat(scale, 1), 0.5 / scale)
        if number < DRAWN:
            box = np.array([128, 128, right, 384]) * scale
            (folder / f"drawn/s{number}.geojson").write_text(qupath({"Tumor": box.tolist()}))

    rows = "".join(f"s{number},p{number},{'ab'[number % 2]}\n" for number in numbers)
    (folder / "list.csv").write_text(f"slide_id,case_id,label\n{rows}")
    return {"csv": folder / "list.csv", "patch_size": 128, "min_tissue": 0.5}
