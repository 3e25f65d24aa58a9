"""Made-up DICOM and NDPI slides, and Aperio's YCbCr tiles. The tests use them too."""

import io
import math
import re
import struct
from functools import reduce
from itertools import accumulate, cycle, pairwise

import cv2
import numpy as np
from PIL import Image, ImageCms
from pydicom import Dataset, dcmwrite, encaps, uid
from pydicom.dataset import FileMetaDataset

_SHORT = 3
_LONG = 4
_RATIONAL = 5
_SIGNED = 9
_FLOAT = 11
_FORMATS = {_SHORT: "H", _LONG: "I", _RATIONAL: "I", _SIGNED: "i", _FLOAT: "f"}


def dataset(**elements):
    result = Dataset()
    result.update(elements)
    return result


def write_dicom(path, frames, size, tile, mpp, series="1.2.3", sparse=False, table="basic", fragments=1, **more):
    """One level. `frames` maps (column, row) to bytes, in the order in which they are stored."""
    syntax = more.pop("syntax", uid.JPEGBaseline8Bit)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    header = dataset(
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID=uid.generate_uid(entropy_srcs=[series, path.name]),
        SeriesInstanceUID=series,
        Modality="SM",
        ImageType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
        DimensionOrganizationType="TILED_SPARSE" if sparse else "TILED_FULL",
        SamplesPerPixel=3,
        PhotometricInterpretation="YBR_FULL_422",
        PlanarConfiguration=0,
        NumberOfFrames=len(frames),
        Rows=tile,
        Columns=tile,
        BitsAllocated=8,
        BitsStored=8,
        HighBit=7,
        PixelRepresentation=0,
        TotalPixelMatrixColumns=size[0],
        TotalPixelMatrixRows=size[1],
        TotalPixelMatrixFocalPlanes=1,
        OpticalPathSequence=[dataset(OpticalPathIdentifier="0", ICCProfile=profile)],
        SharedFunctionalGroupsSequence=[dataset(PixelMeasuresSequence=[dataset(PixelSpacing=[f"{mpp / 1000:g}"] * 2)])],
    )
    header.update(more)
    if sparse:
        places = (
            dataset(ColumnPositionInTotalImagePixelMatrix=x * tile + 1, RowPositionInTotalImagePixelMatrix=y * tile + 1)
            for x, y in frames
        )
        header.PerFrameFunctionalGroupsSequence = [dataset(PlanePositionSlideSequence=[place]) for place in places]
    stored = list(frames.values())
    if not syntax.is_compressed:
        header.PixelData = b"".join(stored)
    elif table == "extended":
        header.PixelData, header.ExtendedOffsetTable, header.ExtendedOffsetTableLengths = encaps.encapsulate_extended(
            stored
        )
    else:
        header.PixelData = encaps.encapsulate(stored, fragments, has_bot=table == "basic")
    header["PixelData"].VR = "OB"
    header.file_meta = FileMetaDataset(dataset(TransferSyntaxUID=syntax))
    path.parent.mkdir(parents=True, exist_ok=True)
    dcmwrite(path, header, enforce_file_format=True)
    return path


def restart_stretches(pixels, width, quality=80):
    """A JPEG's header, and its stretches of 8 rows by `width` pixels without their markers, as [row][column]."""
    settings = {
        cv2.IMWRITE_JPEG_QUALITY: quality,
        cv2.IMWRITE_JPEG_RST_INTERVAL: width // 8,
        cv2.IMWRITE_JPEG_SAMPLING_FACTOR: cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444,
    }
    stream = cv2.imencode(".jpg", pixels[..., ::-1], np.ravel(list(settings.items())).tolist())[1].tobytes()
    start = stream.index(b"\xff\xda\x00\x0c") + 14
    columns = pixels.shape[1] // width
    stretches = re.split(rb"\xff[\xd0-\xd7]", stream[start:-2])
    return stream[:start], [stretches[first : first + columns] for first in range(0, len(stretches), columns)]


def write_ndpi(path, levels, mpp):
    """Each level is (width, height, header, rows of stretches). The stretches are repeated to fill it."""
    with path.open("wb") as file:
        file.write(b"II*\0" + bytes(8))
        link = 4
        for width, height, header, rows in levels:
            frame = header.index(b"\xff\xc0\x00\x11") + 5
            interval = header.index(b"\xff\xdd\x00\x04") + 4
            columns = math.ceil(width / 8 / int.from_bytes(header[interval : interval + 2]))
            stretches = [rows[y % len(rows)][x % len(rows[0])] for y in range(height // 8) for x in range(columns)]
            *starts, size = accumulate((len(stretch) + 2 for stretch in stretches), initial=len(header))
            offset = file.tell()
            shrink = levels[0][0] / width
            file.write(header[:frame] + struct.pack(">HH", height, width) + header[frame + 4 :])
            for stretch, marker in zip(stretches[:-1], cycle(range(0xD0, 0xD8))):
                file.write(stretch + bytes([0xFF, marker]))
            file.write(stretches[-1] + b"\xff\xd9")
            resolution = (_RATIONAL, [round(1e4 / mpp / shrink), 1])
            tags = {
                256: (_LONG, [width]), 257: (_LONG, [height]), 258: (_SHORT, [8, 8, 8]), 259: (_SHORT, [7]),
                262: (_SHORT, [6]), 271: (2, b"Hamamatsu\0"), 273: (_LONG, [offset]), 277: (_SHORT, [3]),
                278: (_LONG, [height]), 279: (_LONG, [size]), 282: resolution, 283: resolution, 296: (_SHORT, [3]),
                530: (_SHORT, [1, 1]), 65420: (_LONG, [1]), 65421: (_FLOAT, [10 / mpp / shrink]),
                65424: (_SIGNED, [0]), 65426: (_LONG, starts),
            }  # fmt: skip
            link = _write_directory(file, tags, link)
    return path


def _write_directory(file, tags, link):
    """As in a TIFF, but links have 8 bytes, and the high halves of the values follow. Returns where its own link is."""
    entries = b""
    for code, (kind, values) in tags.items():
        data = values if isinstance(values, bytes) else struct.pack(f"<{len(values)}{_FORMATS[kind]}", *values)
        if len(data) > 4:
            file.write(bytes(file.tell() % 2))
            offset = file.tell()
            file.write(data)
            data = struct.pack("<I", offset)
        entries += struct.pack("<HHI4s", code, kind, len(values) // (2 if kind == _RATIONAL else 1), data)
    file.write(bytes(file.tell() % 2))
    start = file.tell()
    file.write(struct.pack("<H", len(tags)) + entries + bytes(8 + 4 * len(tags)))
    file.seek(link)
    file.write(struct.pack("<Q", start))
    file.seek(0, 2)
    return start + 2 + len(entries)


def aperio_ycbcr_tile(pixels, decibels=40):
    """JPEG 2000 with its chroma halved along the rows, as in compression 33003.

    No encoder that we depend on subsamples, so each channel is encoded alone, and their packets are interleaved.
    """
    luma, red, blue = cv2.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb))
    heads, packets = zip(*(_packets(plane, decibels) for plane in (luma, blue[:, ::2], red[:, ::2])), strict=True)
    body = b"".join(packet for resolution in zip(*packets, strict=True) for packet in resolution)
    size = b"\xff\x4f\xff\x51\x00\x2f" + heads[0][6:40] + b"\x00\x03" + b"\x07\x01\x01" + b"\x07\x02\x01" * 2
    tile_part = b"\xff\x90\x00\x0a\x00\x00" + struct.pack(">I", len(body) + 14) + b"\x00\x01\xff\x93"
    return size + heads[0][45:] + tile_part + body + b"\xff\xd9"


def _packets(plane, decibels):
    """The main header of a grey JPEG 2000, and a packet for each resolution."""
    options = {"quality_mode": "dB", "quality_layers": [decibels], "num_resolutions": 5, "irreversible": True}
    file = io.BytesIO()
    Image.fromarray(plane).save(file, "JPEG2000", no_jp2=True, plt=True, **options)
    stream = file.getvalue()
    tile_part = stream.index(b"\xff\x90\x00\x0a")
    end = tile_part + 14 + int.from_bytes(stream[tile_part + 14 : tile_part + 16])
    numbers = re.findall(rb"[\x80-\xff]*[\x00-\x7f]", stream[tile_part + 17 : end])  # seven bits to a byte
    lengths = [reduce(lambda total, byte: total << 7 | byte & 127, number, 0) for number in numbers]
    return stream[:tile_part], [stream[start:stop] for start, stop in pairwise(accumulate(lengths, initial=end + 2))]
