"""Loose images, each embedded to a file of its own."""

import os
import posixpath
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from wsi_features.base.errors import ItemError, RunError, brief
from wsi_features.base.options.extracting import Images, Models
from wsi_features.base.pixels import Picture
from wsi_features.encoders.vision.resolve import resolve
from wsi_features.engine.batches.items import EncoderOutput
from wsi_features.engine.events import Emit, Note, Words
from wsi_features.extraction.pictures import MAX_BYTES, USUAL_SHAPE, decode_picture, with_centre_crop
from wsi_features.other_inputs.groups import ItemGroup, Origin, groups_of, record_index
from wsi_features.other_inputs.images.manifests import images_under, read_manifest
from wsi_features.store.folder import EncoderFolder, OutputFolder
from wsi_features.store.identity import content_digest, last_seen

_NAME_BYTES = 255


class ImageSource:
    """The images of a folder or a manifest. An image's name is its path from the root."""

    words = Words(None, "image")
    shape = USUAL_SHAPE

    def __init__(self, images: Images, models: Models, out: OutputFolder, limit: int | None, emit: Emit) -> None:
        self._out = out
        root = images.root
        if root is None and images.manifest:
            root = images.manifest.parent
        if root is None:
            raise RunError("No images are given.", "Give --root DIR, --manifest FILE, or both.")
        records = read_manifest(images.manifest) if images.manifest else None
        if not root.is_dir():
            raise RunError(f"The folder {root} does not exist.", "Give --root the folder that the paths start from.")
        self._root = root
        self.location = root
        if records is None:
            names = list(images_under(root))
            if not names:
                raise RunError(f"There is no image under {root}.", "Check --root.")
        else:
            names = self._listed_names(records, emit)
        self._names = names[:limit]
        self.encoders = [with_centre_crop(spec) for spec in resolve(models)]

    def folder(self, encoder: str) -> EncoderFolder:
        return self._out.encoder(encoder)

    def recipe(self) -> dict[str, Any]:
        return {"input": "images"}

    def record(self, outputs: Sequence[EncoderOutput]) -> None:
        for output in outputs:
            record_index(output.folder, self, self._names)

    def units(self) -> list[ItemGroup]:
        return groups_of(self, self._names)

    def file(self, name: str) -> str | None:
        return None if _name_problem(name) else f"{name}.pt"

    def load(self, name: str) -> tuple[Picture, Origin]:
        problem = _name_problem(name)
        if problem:
            raise ItemError(problem)
        data, origin = read_image(self._root / name)
        return decode_picture(data), origin

    def is_unchanged(self, name: str, origin: Origin) -> bool:
        return image_is_unchanged(self._root / name, origin)

    def label(self, name: str) -> str:
        return name

    def content(self, name: str, row: Any) -> object:
        return row

    def _listed_names(self, records: list[list[str]], emit: Emit) -> list[str]:
        """Name each image of a manifest once."""
        empty_count = records.count([])
        if empty_count:
            emit(Note(f"{empty_count:,} of the {len(records):,} records name no image.", warning=True))
        names = list(dict.fromkeys(self._name(text) for paths in records for text in paths))
        if not any(os.path.exists(self._root / name) for name in names):  # noqa: PTH110  it takes any string
            raise RunError(
                f"None of the images exists; the first would be {self._root / names[0]}.",
                "Give --root the folder that the paths start from.",
            )
        return names

    def _name(self, text: str) -> str:
        """Turn a manifest's path into one from the root, if it lies under the root."""
        if "\\" in text and not os.path.exists(self._root / text):  # noqa: PTH110  written on Windows
            text = text.replace("\\", "/")
        name = posixpath.normpath(text)
        if _is_outside_root(name):
            whole = Path(os.path.abspath(self._root / name))  # noqa: PTH100  without following links
            for root in (Path(os.path.abspath(self._root)), self._root.resolve()):  # noqa: PTH100
                if whole.is_relative_to(root):
                    return whole.relative_to(root).as_posix()
        return name


def image_is_unchanged(path: Path, origin: Origin) -> bool:
    try:
        if last_seen(path.stat()) == origin["seen"]:
            return True
        _, current = read_image(path)
        return current["sha256"] == origin["sha256"]
    except (OSError, ItemError):  # people delete images that are done
        return True


def read_image(path: Path) -> tuple[bytes, Origin]:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_BYTES:
            raise ItemError(f"It is not a file of at most {MAX_BYTES >> 30} GiB.")
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        raise ItemError(f"Cannot read it: {brief(error)}.") from error
    return data, {"sha256": content_digest(data), "seen": last_seen(status)}


def _is_outside_root(name: str) -> bool:
    return name.partition("/")[0] in ("", "..")


def _name_problem(name: str) -> str | None:
    """Say why an image of this name can have no file in the output, or return None if it can."""
    if _is_outside_root(name):
        return "It lies outside --root, so it has no place in the output."
    try:
        parts = os.fsencode(f"{name}.pt").split(b"/")
        is_valid = all(len(part) <= _NAME_BYTES and b"\0" not in part for part in parts)
    except UnicodeEncodeError:
        is_valid = False
    if not is_valid:
        return "Its name, with .pt added, is too long or not valid."
    return None
