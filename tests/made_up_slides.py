"""Slides of the formats that few libraries write. Each maker takes a new folder, and returns the slide's path."""

import struct

import imagecodecs
import numpy as np
import tifffile
from pydicom import uid

from benchmarks.writers import aperio_ycbcr_tile, restart_stretches, write_dicom, write_ndpi
from tests.support import write_scn, write_slide

# Noise, and both ends of the range, where a wrong rounding shows.
PIXELS = np.random.default_rng(0).integers(-60, 316, (616, 768, 3)).clip(0, 255).astype(np.uint8)
PIXELS[200:330, 300:500] = 255


def tiles_of(pixels, encode, side=96):
    """Encode each tile, and return them by (column, row), one row after another."""
    height, width, _ = pixels.shape
    padded = np.pad(pixels, ((0, -height % side), (0, -width % side), (0, 0)))
    tiles = {}
    for y in range(0, height, side):
        for x in range(0, width, side):
            tiles[x // side, y // side] = encode(padded[y : y + side, x : x + side].copy())
    return tiles


def pyramid(pixels=PIXELS):
    return [pixels, pixels[:301, :381], pixels[:149, :190]]


def jpeg(tile):
    return imagecodecs.jpeg8_encode(tile, 90)


def dicom(folder, encode=jpeg, arrange=lambda frames: frames, **options):
    for number, pixels in enumerate(pyramid()):
        height, width, _ = pixels.shape
        frames = arrange(tiles_of(pixels, encode))
        write_dicom(folder / f"{number}.dcm", frames, (width, height), 96, 0.5, **options)
    return folder / "0.dcm"


def reversed_without_first(frames):
    return dict(list(frames.items())[:0:-1])


def concatenation(folder):
    """One level in two files, whose names sort the other way round."""
    frames = list(tiles_of(PIXELS, jpeg).items())
    for number, (name, start, stop) in enumerate((("b", 0, 20), ("a", 20, None)), 1):
        attributes = {
            "ConcatenationUID": "1.9",
            "InConcatenationNumber": number,
            "InConcatenationTotalNumber": 2,
            "ConcatenationFrameOffsetNumber": start,
            "SOPInstanceUIDOfConcatenationSource": "1.8",
        }
        write_dicom(folder / f"{name}.dcm", dict(frames[start:stop]), (768, 616), 96, 0.5, **attributes)
    return folder / "a.dcm"


def ndpi(folder):
    folder.mkdir()
    levels = []
    for pixels in (np.tile(PIXELS[:608], (2, 2, 1)), PIXELS[:304, :384]):
        height, width, _ = pixels.shape
        levels.append((width, height, *restart_stretches(pixels, 384)))
    return write_ndpi(folder / "a.ndpi", levels, 0.5)


def aperio_ycbcr(folder):
    folder.mkdir()
    with tifffile.TiffWriter(folder / "a.svs") as tiff:
        for pixels in pyramid():
            options = {"tile": (96, 96), "compression": 33003, "description": "Aperio x|MPP = 0.5", "metadata": None}
            tiff.write(iter(tiles_of(pixels, aperio_ycbcr_tile).values()), shape=pixels.shape, dtype="u1", **options)
    return folder / "a.svs"


def philips(folder):
    """Its pages are padded to whole tiles, and its first tile was not scanned."""
    folder.mkdir()

    def attribute(name, value):
        return f'<Attribute Name="{name}">{value}</Attribute>'

    def spacing(microns):
        return attribute("DICOM_PIXEL_SPACING", f"&quot;{microns / 1000}&quot; &quot;{microns / 1000}&quot;")

    def objects(kind, contents):
        members = "".join(f'<DataObject ObjectType="{kind}">{text}</DataObject>' for text in contents)
        return f"<Array>{members}</Array>"

    levels = objects("PixelDataRepresentation", [spacing(0.5 * shrink) for shrink in (1, 2, 4)])
    image = attribute("PIM_DP_IMAGE_TYPE", "WSI") + spacing(0.5)
    image += attribute("PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", levels)
    images = attribute("PIM_DP_SCANNED_IMAGES", objects("DPScannedImage", [image]))
    description = f'<?xml version="1.0"?><DataObject ObjectType="DPUfsImport">{images}</DataObject>'
    with tifffile.TiffWriter(folder / "a.tiff") as tiff:
        for shrink in (1, 2, 4):
            tiles = tiles_of(PIXELS[::shrink, ::shrink], jpeg, 80) | {(0, 0): b""}
            last_column, last_row = max(tiles)
            tiff.write(
                iter(tiles.values()),
                shape=(80 * (last_row + 1), 80 * (last_column + 1), 3),
                dtype="u1",
                description=description if shrink == 1 else "",
                subfiletype=0 if shrink == 1 else 1,
                software="Philips DP v1.0",
                tile=(80, 80),
                compression="jpeg",
                metadata=None,
            )
    return folder / "a.tiff"


def ventana(folder):
    """Two areas of 2 × 2 tiles, with nothing scanned between them."""
    folder.mkdir()
    scan = b'<Metadata><iScan Magnification="20" ScanRes="0.5"/></Metadata>'

    def area(left):
        joint = '<TileJointInfo Confidence="99" Direction="{}" Tile1="{}" Tile2="{}" OverlapX="0" OverlapY="0"/>'
        seams = (("RIGHT", 1, 2), ("UP", 2, 3), ("RIGHT", 4, 3), ("UP", 1, 4))
        joints = "".join(joint.format(*seam) for seam in seams)
        size = 'Width="128" Height="128" NumRows="2" NumCols="2"'
        return f'<ImageInfo AOIScanned="1" {size} Pos-X="{left}" Pos-Y="0">{joints}</ImageInfo>'

    origins = '<AOI0 OriginX="0" OriginY="0"/><AOI1 OriginX="512" OriginY="0"/>'
    stitching = f"<EncodeInfo><SlideStitchInfo>{area(0)}{area(512)}</SlideStitchInfo><AoiOrigin>{origins}</AoiOrigin>"
    with tifffile.TiffWriter(folder / "a.bif", bigtiff=True) as tiff:
        for pixels, description, xml in (
            (PIXELS[:64, :64], "Label Image", scan),
            (PIXELS[:256], "level=0 mag=20 quality=90", f"{stitching}</EncodeInfo>".encode()),
        ):
            options = {"tile": (128, 128), "compression": "jpeg"} if "level" in description else {}
            tiff.write(pixels, description=description, extratags=[(700, 1, len(xml), xml)], metadata=None, **options)
    return folder / "a.bif"


def scn(folder):
    folder.mkdir()
    return write_scn(folder / "a.scn", PIXELS, (128, 256))


def write_zarr(
    path, pixels, version="0.5", labels=("Red", "Green", "Blue"), axes="cyx", group="", name="scan", **options
):
    """Write an OME-Zarr image of two levels. `axes` names the axes of `pixels`."""
    import zarr

    root = zarr.open_group(path, mode="a", zarr_format=3 if version == "0.5" else 2)
    image = root.create_group(group) if group else root
    datasets = []
    for shrink in (1, 2):
        steps = [shrink if axis in "xy" else 1 for axis in axes]
        level = pixels[tuple(slice(None, None, step) for step in steps)]
        chunks = [128 if axis in "xy" else 1 for axis in axes]
        image.create_array(str(shrink), data=level, **{"chunks": chunks} | options)
        scale = [500 * shrink if axis in "xy" else 1 for axis in axes]
        datasets.append({"path": str(shrink), "coordinateTransformations": [{"type": "scale", "scale": scale}]})

    named_axes = []
    for axis in axes:
        if axis in "xy":
            named_axes.append({"name": axis, "type": "space", "unit": "nanometer"})
        else:
            named_axes.append({"name": axis})
    metadata = {
        "multiscales": [{"name": name, "axes": named_axes, "datasets": datasets}],
        "omero": {"channels": [{"label": label} for label in labels]},
    }
    if version == "0.5":
        metadata = {"ome": metadata | {"version": version}}
    image.attrs.update(metadata)
    return path


def without_t_and_z(path):
    """Rewrite a CZI as a slide scanner has it, which OpenSlide opens. Zeiss's writer always adds those dimensions."""
    data = bytearray(path.read_bytes())
    (directory,) = struct.unpack_from("<q", data, 84)
    position = directory + 160
    entries = b""
    (entry_count,) = struct.unpack_from("<i", data, directory + 32)
    for _ in range(entry_count):
        block, count = struct.unpack_from("<q14xi", data, position + 6)
        size = 32 + 20 * count
        dimensions = [data[start : start + 20] for start in range(position + 32, position + size, 20)]
        kept = [dimension for dimension in dimensions if dimension[0] not in b"TZ"]
        entry = data[position : position + 28] + struct.pack("<i", len(kept)) + b"".join(kept)
        data[block + 48 : block + 48 + size] = entry.ljust(size, b"\0")
        entries += entry
        position += size
    data[directory + 160 : position] = entries.ljust(position - directory - 160, b"\0")
    used = struct.pack("<q", 128 + len(entries))
    data[directory + 24 : directory + 32] = used
    struct.pack_into("<q", data, 104, len(data))  # OpenSlide needs a directory of attachments, even an empty one
    data += struct.pack("<16s2q256x", b"ZISRAWATTDIR", 256, 256)
    path.write_bytes(data)
    return path


def mirax(folder, pixels, preview):
    """One level of lossless tiles of 128 pixels, without overlaps."""
    (folder / "a").mkdir(parents=True)
    (folder / "a.mrxs").write_bytes(jpeg(preview))
    tiles = list(tiles_of(pixels, imagecodecs.png_encode, 128).values())
    (folder / "a/Data0000.dat").write_bytes(b"".join(tiles))
    index = b"01.02" + b"1" * 31 + struct.pack("<7i", 44, 0, 48, 0, 56, len(tiles), 0)
    offset = 0
    for number, tile in enumerate(tiles):
        index += struct.pack("<4i", number, offset, len(tile), 0)
        offset += len(tile)
    (folder / "a/Index.dat").write_bytes(index)
    settings = f"""[GENERAL] SLIDE_VERSION=01.03 SLIDE_ID={"1" * 31} OBJECTIVE_MAGNIFICATION=20
        IMAGENUMBER_X={pixels.shape[1] // 128} IMAGENUMBER_Y={len(pixels) // 128}
        [DATAFILE] FILE_COUNT=1 FILE_0=Data0000.dat
        [LEVEL] IMAGE_CONCAT_FACTOR=0 OVERLAP_X=0 OVERLAP_Y=0 MICROMETER_PER_PIXEL_X=0.5 MICROMETER_PER_PIXEL_Y=0.5
        IMAGE_FORMAT=PNG IMAGE_FILL_COLOR_BGR=16777215 DIGITIZER_WIDTH=128 DIGITIZER_HEIGHT=128
        [HIERARCHICAL] HIER_COUNT=1 NONHIER_COUNT=0 INDEXFILE=Index.dat HIER_0_COUNT=1 HIER_0_VAL_0_SECTION=LEVEL"""
    (folder / "a/Slidedat.ini").write_text("\n".join([*settings.split(), "HIER_0_NAME=Slide zoom level"]))
    return folder / "a.mrxs"


def write_czi(path, scenes, jpeg_xr=False):
    """Write a CZI with Zeiss's own writer. Each scene is a list of (RGB pixels, corner, focal plane)."""
    from pylibCZIrw import czi

    with czi.create_czi(str(path)) as file:
        for number, parts in enumerate(scenes):
            for pixels, corner, depth in parts:
                file.write(pixels[..., ::-1].copy(), corner, {"C": 0, "T": 0, "Z": depth}, scene=number)
        file.write_metadata(scale_x=0.5e-6, scale_y=0.5e-6)
    if jpeg_xr:
        first_pixels, _, _ = scenes[0][0]
        _compress_first_block(path, first_pixels)
    return path


def _compress_first_block(path, pixels):
    """Replace a CZI's first block in place by JPEG XR, which Zeiss's writer lacks."""
    data = bytearray(path.read_bytes())
    block = data.index(b"ZISRAWSUBBLOCK") + 32
    stream = imagecodecs.jpegxr_encode(pixels)
    stream = stream.replace(b"\x76\x8d\xc9\x0d", b"\x76\x8d\xc9\x0c")  # the pixel format's id: BGR, as Zeiss has it
    start = data.index(pixels[..., ::-1].tobytes())
    data[start : start + len(stream)] = stream
    struct.pack_into("<q", data, block + 8, len(stream))
    directory_entry = data.index(b"DV", data.index(b"ZISRAWDIRECTORY") + 160)
    for entry in (block + 16, directory_entry):
        struct.pack_into("<i", data, entry + 18, 4)  # the code of that compression
    path.write_bytes(data)


MAKERS = {
    "philips": philips,
    "svs": lambda folder: write_slide(folder / "a.svs", PIXELS, downsamples=(1, 2.013, 4.1), tile=80),
    "whole levels": lambda folder: write_slide(folder / "a.tif", PIXELS, downsamples=(1, 2, 4), tile=80),
    "33003": aperio_ycbcr,
    "ndpi": ndpi,
    "dicom": dicom,
    "no table": lambda folder: dicom(folder, table=None),
    "extended table": lambda folder: dicom(folder, table="extended"),
    "fragments": lambda folder: dicom(folder, fragments=3),
    "sparse": lambda folder: dicom(folder, arrange=reversed_without_first, sparse=True),
    "raw": lambda folder: dicom(
        folder, np.ndarray.tobytes, syntax=uid.ExplicitVRLittleEndian, PhotometricInterpretation="RGB"
    ),
    "dicom 2000": lambda folder: dicom(
        folder,
        lambda tile: imagecodecs.jpeg2k_encode(tile, codecformat="j2k", mct=False),
        syntax=uid.JPEG2000Lossless,
        PhotometricInterpretation="RGB",
    ),
    "concatenation": concatenation,
}
