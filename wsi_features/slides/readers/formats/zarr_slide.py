"""OME-Zarr 0.4 and 0.5, on a disk or at an address."""

import math
import warnings
from contextlib import AbstractContextManager, nullcontext
from itertools import compress, product
from operator import methodcaller
from typing import Any

import numpy as np

from wsi_features.base.errors import UnitError
from wsi_features.base.remote.address import Address, Location, request_threads
from wsi_features.base.remote.lookahead import Lookahead
from wsi_features.base.remote.stores import asking
from wsi_features.slides.readers.base import (
    SlideInfo,
    chosen_plane,
    chosen_scene,
    needs_extra,
    not_brightfield,
    unsupported,
)
from wsi_features.slides.readers.decoding.channels import colour_order, narrowed
from wsi_features.slides.readers.decoding.tiled_slide import TiledSlide, levels_of
from wsi_features.slides.readers.decoding.tiles import StoredTiles, TiledLevel
from wsi_features.slides.readers.formats.scenes import NO_SCAN
from wsi_features.slides.readers.formats.stated_mpp import in_microns

ROOT_FILES = ("zarr.json", ".zgroup")
_LEAST_TILE = 512  # a call into zarr costs a millisecond


class ZarrSlide(TiledSlide):
    def __init__(self, path: Location, number: int) -> None:
        scenes = _images(path)
        image = chosen_scene(scenes, path, number)
        pyramid = _pyramid(image)
        arrays = _arrays(path, image)
        axes = [axis["name"].lower() for axis in pyramid["axes"]]
        sizes = dict(zip(axes, arrays[0].shape, strict=True))
        channels = _described(image).get("omero", {}).get("channels", [])
        names = [str(channel.get("label", "")) for channel in channels]
        if sizes.get("c") != 3 or arrays[0].dtype.str[1:] not in ("u1", "u2") or not sizes.keys() <= set("tczyx"):
            what = f"it has the axes {''.join(axes)}, of sizes {arrays[0].shape}, in {arrays[0].dtype}"
            if any(names):
                what = f"its channels are {', '.join(names)}, as in fluorescence"
            raise not_brightfield(path, what)
        colours = [int(str(channel.get("color") or 0).lstrip("#"), 16) for channel in channels]
        order = colour_order(path, names, colours)
        depth, plane = chosen_plane(sizes.get("z", 1), sizes.get("t", 1))
        readers = [_Level(path, array, axes, depth, order) for array in arrays]
        for reader in readers:
            self.resources.callback(reader.fetch_ahead, [])
        levels = [reader.tiles for reader in readers]
        x = _microns(pyramid, axes.index("x"))
        y = _microns(pyramid, axes.index("y"))
        info = SlideInfo(
            levels=levels_of([(level.width, level.height) for level in levels]),
            vendor="ome-zarr",
            mpp=(x, y) if x and y else None,
            mpp_source="OME metadata",
            scenes=len(scenes),
            plane=plane,
        )
        if arrays[0].dtype.itemsize > 1:
            levels = narrowed(levels)
        super().__init__([TiledLevel(level) for level in levels], info)


class _Level:
    """One array of the pyramid, read in tiles that are made of whole chunks."""

    def __init__(self, path: Location, array: Any, axes: list[str], depth: int, order: list[int]) -> None:
        self._path = path
        self._array = array
        self._axes = axes
        self._depth = depth
        self._order = order
        self._ahead: tuple[dict[int, int], Lookahead[np.ndarray]] | None = None
        width = array.shape[axes.index("x")]
        height = array.shape[axes.index("y")]
        tile_width = _tile_side(array.chunks[axes.index("x")])
        tile_height = _tile_side(array.chunks[axes.index("y")])
        self._columns = math.ceil(width / tile_width)
        sizes = np.ones(self._columns * math.ceil(height / tile_height))
        self.tiles = StoredTiles(
            width,
            height,
            tile_width,
            tile_height,
            channels=3,
            sizes=sizes,
            pieces=lambda _: (),
            decode=self._decode,
            fetch_ahead=self.fetch_ahead,
        )

    def fetch_ahead(self, indices: list[int]) -> None:
        if self._ahead:
            self._ahead[1].close()
        if isinstance(self._path, Address):
            sizes = [self.tiles.tile_width * self.tiles.tile_height * 3 * self._array.dtype.itemsize] * len(indices)
            numbers = {index: number for number, index in enumerate(indices)}
            self._ahead = numbers, Lookahead(lambda number: self._read(indices[number]), sizes)

    def _decode(self, _: list[bytes], index: int) -> np.ndarray:
        if self._ahead:
            numbers, ahead = self._ahead
            if index in numbers:
                return ahead.get(numbers[index])
        return self._read(index)

    def _read(self, index: int) -> np.ndarray:
        row, column = divmod(index, self._columns)
        width = self.tiles.tile_width
        height = self.tiles.tile_height
        chosen = {
            "t": 0,
            "z": self._depth,
            "c": slice(None),
            "y": slice(row * height, (row + 1) * height),
            "x": slice(column * width, (column + 1) * width),
        }
        with _requesting(self._path):
            values = self._array[tuple(chosen[axis] for axis in self._axes)]
        kept = [axis for axis in self._axes if axis in "cyx"]
        planes = values.transpose([kept.index(axis) for axis in "cyx"])
        # Zarr takes an absent chunk for a blank one, so one that was deleted under us would pass.
        if any((plane == (self._array.fill_value or 0)).all() for plane in planes) and not _is_there(self._path):
            raise UnitError(f"{self._path} was removed while it was being read.", "Restore it, and run again.")
        return np.dstack([planes[channel] for channel in self._order])


def _tile_side(chunk_side: int) -> int:
    return chunk_side * math.ceil(_LEAST_TILE / chunk_side)


def sampled_files(path: Location) -> list[Location]:
    """Sample a Zarr's files, the same way wherever it lies: the descriptions, and chunks from all over it."""
    prefix = path.as_prefix()[1] if isinstance(path, Address) else ""
    names = []
    for image in _images(path):
        arrays = _arrays(path, image)
        names += [f"{image.path}/{name}" for name in ("zarr.json", ".zattrs")]
        for array in (arrays[0], arrays[-1]):
            file_shape = array.shards or array.chunks
            counts = [math.ceil(side / file_side) for side, file_side in zip(array.shape, file_shape, strict=True)]
            *others, rows, columns = counts
            for row, column in product((1, 2, 3), repeat=2):
                place = (*(side // 2 for side in others), rows * row // 4, columns * column // 4)
                names.append(f"{array.path}/{array.metadata.encode_chunk_key(place)}")
    files = [path / name.removeprefix(prefix).lstrip("/") for name in dict.fromkeys(names)]
    is_file = methodcaller("is_file")
    exists = request_threads().map(is_file, files) if isinstance(path, Address) else map(is_file, files)
    return list(compress(files, exists))


def _is_there(path: Location) -> bool:
    for name in ROOT_FILES:
        file = path / name
        if file.is_file():
            return bool(file.version_now()) if isinstance(file, Address) else True
    return False


def _requesting(path: Location) -> AbstractContextManager[None]:
    # A decoder's errors pass, since they cost only the patches on the chunk.
    return asking(path, passing=(ValueError, RuntimeError)) if isinstance(path, Address) else nullcontext()


def _images(path: Location) -> list[Any]:
    """Find the images, the largest first. bioformats2raw numbers its images, the label among them."""
    try:
        import zarr
    except ImportError as error:
        raise needs_extra(path, "reading OME-Zarr", "zarr") from error

    def numbered(root: Any) -> list[Any]:
        groups: list[Any] = []
        while True:
            group = root.get(str(len(groups)))
            if group is None:
                return groups
            groups.append(group)

    def find() -> list[Any]:
        with _requesting(path), warnings.catch_warnings(action="ignore"):
            if isinstance(path, Address):
                from zarr.storage import ObjectStore

                store, prefix = path.as_prefix()
                root = zarr.open_group(ObjectStore(store, read_only=True), path=prefix, mode="r")
            else:
                root = zarr.open_group(path, mode="r")
            groups = [root] if "multiscales" in _described(root) else numbered(root)
        images = [group for group in groups if "multiscales" in _described(group) and "axes" in _pyramid(group)]
        if not images:
            raise unsupported(path, "it is a Zarr, but no OME-Zarr image of version 0.4 or 0.5", "Use bioformats2raw.")
        if len(images) == 1:
            return images
        main = max(images, key=lambda image: _arrays(path, image)[0].size)
        others = [image for image in images if image is not main]
        scans = [image for image in others if not NO_SCAN.search(_pyramid(image).get("name", ""))]
        return [main, *scans]

    return path.remembered("images", find) if isinstance(path, Address) else find()


def _described(group: Any) -> dict[str, Any]:
    attributes = group.attrs.asdict()
    return attributes.get("ome", attributes)


def _pyramid(image: Any) -> dict[str, Any]:
    return _described(image)["multiscales"][0]


def _arrays(path: Location, image: Any) -> list[Any]:
    def find() -> list[Any]:
        with _requesting(path), warnings.catch_warnings(action="ignore"):
            return [image[level["path"]] for level in _pyramid(image)["datasets"]]

    return path.remembered(f"arrays of {image.path}", find) if isinstance(path, Address) else find()


def _microns(pyramid: dict[str, Any], axis: int) -> float | None:
    finest = pyramid["datasets"][0]
    steps = [*finest.get("coordinateTransformations", []), *pyramid.get("coordinateTransformations", [])]
    scales = [step["scale"][axis] for step in steps if step["type"] == "scale"]
    return in_microns(math.prod(scales), pyramid["axes"][axis].get("unit") or "") if scales else None
