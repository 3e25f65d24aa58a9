"""From the bytes of an image file to upright 8-bit RGB, and how encoders take pictures of any shape."""

import io
import warnings
from dataclasses import replace

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from wsi_features.base.errors import ItemError, parsing
from wsi_features.base.jpeg import CORRUPT_JPEG, decode_jpeg
from wsi_features.base.pixels import MAX_PIXELS_AT_ONCE, WHITE, Picture, opaque
from wsi_features.encoders.encoder import EncoderSpec
from wsi_features.encoders.preprocessing import Preprocessing

SUFFIXES = ("png", "jpg", "jpeg", "jfif", "tif", "tiff", "bmp", "webp", "gif", "jp2", "ppm", "pgm", "pbm", "avif")
MAX_BYTES = 1 << 30
USUAL_SHAPE = (512, 512)
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "JPEG2000", "PPM", "AVIF")  # not those that start a program
_MAX_ASPECT = 200  # resizing the short side of a thinner strip would take gigabytes
# Tags of TIFF and EXIF.
_BITS = 258
_PHOTOMETRIC = 262
_ORIENTATION = 274

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # we have a limit of our own


def with_centre_crop(spec: EncoderSpec[Preprocessing]) -> EncoderSpec[Preprocessing]:
    """Give the central square to an encoder that names no crop, since it was written for square patches."""
    steps = spec.preprocessing
    if steps.keep_aspect and steps.resize and not steps.crop:
        return replace(spec, preprocessing=replace(steps, crop=steps.resize))
    return spec


def decode_picture(data: bytes) -> Picture:
    with parsing(ItemError, "It is damaged", ""):
        try:
            pixels = _rgb(_upright(data))
        except UnidentifiedImageError as error:
            raise ItemError("It is not an image that we can read." if data else "It is an empty file.") from error
        except Image.DecompressionBombError as error:
            raise ItemError(f"It has more than {MAX_PIXELS_AT_ONCE:,} pixels.") from error
    return Picture(pixels, pixels.shape[:2])


def _upright(data: bytes) -> Image.Image:
    image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS_AT_ONCE:
        raise Image.DecompressionBombError
    if max(image.size) > _MAX_ASPECT * min(image.size):
        raise ItemError(f"At {image.width:,} × {image.height:,} pixels it is too thin to resize.")
    if image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L"):
        try:
            strict = Image.fromarray(decode_jpeg(data))
        except ValueError as error:
            if str(error).startswith(CORRUPT_JPEG):  # Pillow would fill the damaged stretch with grey
                raise
        else:
            strict.getexif()[_ORIENTATION] = image.getexif().get(_ORIENTATION, 1)
            image = strict
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _rgb(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255
        image = _to_eight_bits(image)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return opaque(np.asarray(image.convert(mode)), WHITE)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    tags = getattr(image, "tag_v2", {})
    values = np.asarray(image)
    if image.mode == "F":
        white = 1
    else:
        bits = tags.get(_BITS, (16,))[0]
        white = 2 ** min(bits, 16) - 1
    if not 0 <= values.min() <= values.max() <= white:
        raise ItemError(f"Its values run from {values.min():g} to {values.max():g}, and not within 0 to {white}.")
    if tags.get(_PHOTOMETRIC) == 0:  # zero is white, which Pillow heeds only at 8 bits
        values = white - values
    return Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))
