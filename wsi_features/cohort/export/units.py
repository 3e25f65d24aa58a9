"""One slide's export as a unit for the engine: its features, or its patches' pictures."""

import io
import json
import re
import tarfile
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from wsi_features.cohort.attention import attention_of, ranking
from wsi_features.cohort.export.formats import STAMP_ATTRIBUTE, Exported, Format
from wsi_features.cohort.feature_space import FeatureSpace
from wsi_features.cohort.features import checked_blocks, checked_coords, measures_of
from wsi_features.cohort.other_results import other_results
from wsi_features.cohort.patch_pictures import PatchPictures
from wsi_features.cohort.pictures import open_as_tiled, ranks
from wsi_features.cohort.stored import Cohort, opened
from wsi_features.engine.events import Outcome
from wsi_features.engine.pool import OneStepUnit
from wsi_features.engine.units import Output
from wsi_features.errors import ItemError, UnitError
from wsi_features.store.feature_files import Header, is_whole_pt, read_header
from wsi_features.store.files import make_folder, publish, read_json, storing, write_json
from wsi_features.store.folder import EncoderFolder
from wsi_features.store.hdf5 import open_h5
from wsi_features.store.identity import digest, last_seen

_MAY_START_ANYWHERE = ("mirax", "leica", "ventana", "philips", "zeiss", "dicom")  # vendors whose scans can have bounds


@dataclass(frozen=True)
class Layout:
    cohort: Cohort
    folder: EncoderFolder
    style: Format
    root: Path
    encoder: str  # as the other tool calls it
    overlap: int
    models: Sequence[Path]
    space: FeatureSpace


class _SlideExport(OneStepUnit):
    weight = 0

    def __init__(self, cohort: Cohort, folder: EncoderFolder | None, slide_id: str, receipt: Path) -> None:
        self.id, self._cohort, self._folder, self._receipt = slide_id, cohort, folder, receipt

    @property
    @abstractmethod
    def paths(self) -> list[Path]: ...

    def _header(self) -> Header | None:
        """Raises UnitError unless the slide is done."""
        found = self._folder and self._cohort.standing(self._folder, self.id)
        if (outcome := found.outcome if found else other_results(self._cohort)[0].outcome(self.id)).state != "done":
            raise UnitError(f"{outcome.state}: {outcome.reason}".strip(": "), outcome.remedy)
        return found.header if found else None

    def _stamp(self) -> str:
        paths = [*([self._folder.h5(self.id)] if self._folder else []), self._cohort.out.bag(self.id)]
        return digest([last_seen(path.stat()) for path in paths if path.exists()])

    def _as_written(self, stamp: str) -> list[object]:
        return [stamp, digest([path.stat().st_size for path in self.paths if path.exists()])]


class FeaturesExport(_SlideExport):
    def __init__(self, layout: Layout, slide_id: str, name: str) -> None:
        super().__init__(layout.cohort, layout.folder, slide_id, layout.root / ".exported" / f"{name}.json")
        self._layout, self._name = layout, name

    @property
    def paths(self) -> list[Path]:
        return [self._layout.root / file for file in self._layout.style.files(self._name, self._layout.encoder)]

    def finished(self, output: Output) -> Outcome | None:
        header, dataset = self._header(), self._layout.style.dataset
        is_current = read_json(self._receipt) == self._as_written(self._stamp())
        with suppress(Exception), open_h5(self.paths[0]) as h5:  # absent or damaged, it is written again
            is_whole = all(is_whole_pt(path) or read_header(path) for path in self.paths[1:])
            is_current = is_whole and h5[dataset].attrs[STAMP_ATTRIBUTE] == self._stamp()
        return Outcome(self.id, output.name, "done", header.patches, skipped=True) if header and is_current else None

    def make(self, output: Output) -> Outcome:
        layout, stamp, header = self._layout, self._stamp(), self._header()
        assert header
        with opened(layout.folder, self.id) as h5:
            coords, failed_coords = checked_coords(h5, header)
            slide = Exported(
                name=self._name,
                encoder=layout.encoder,
                shape=h5["features"].shape,
                blocks=checked_blocks(h5, header),
                coords=coords,
                measures=measures_of(layout.cohort.out, self.id, header, failed_coords),
                for_qupath=lambda: (self._corner(header), self._maps(coords)),
                attributes=header.attributes,
                overlap=layout.overlap,
                stamp=stamp,
                staging=output.folder.unfinished(self.id),
            )
            layout.style.write(slide, self.paths)
        if layout.style.library:  # QuPath's files also hang on models and on the other slides, and are always redone
            write_json(self._receipt, self._as_written(stamp))
        return Outcome(self.id, output.name, "done", header.patches)

    def _corner(self, header: Header) -> tuple[int, int]:
        """QuPath counts from the corner of the scanned area."""
        try:
            with open_as_tiled(self._cohort.out, self._cohort.entry(self.id)) as slide:
                return slide.info.bounds[:2] if slide.info.bounds else (0, 0)
        except (UnitError, OSError) as error:
            if header.attributes.get("scanner", "").lower().startswith(_MAY_START_ANYWHERE):
                raise UnitError(
                    "Only the slide tells where QuPath counts from, and it cannot be read.", "Give --slides."
                ) from error
        return 0, 0

    def _maps(self, coords: np.ndarray) -> dict[str, np.ndarray]:
        layout = self._layout
        maps = {"cluster": layout.space.clusters(layout.space.project(self.id)[0])}
        for name, arrays in attention_of(self._cohort, layout.folder, self.id, coords, layout.models).items():
            maps |= {f"attention_{name}": arrays["attention"], f"attention_rank_{name}": ranks(ranking(arrays))}
        return maps


class PicturesExport(_SlideExport):
    """`place` is the slide's folder, or with `.tar` its shard."""

    def __init__(
        self, cohort: Cohort, folder: EncoderFolder | None, slide_id: str, place: Path, as_shard: bool, kind: str
    ) -> None:
        super().__init__(cohort, folder, slide_id, place.parent / ".exported" / f"{place.name}.json")
        self._place, self._as_shard, self._kind = place, as_shard, kind

    @property
    def paths(self) -> list[Path]:
        if self._as_shard:
            return [self._place.with_name(f"{self._place.name}.tar")]
        return sorted(
            path for path in self._place.glob(f"*.{self._kind}") if re.fullmatch(r"-?\d+_-?\d+(_\d+)?", path.stem)
        )

    def finished(self, output: Output) -> Outcome | None:
        self._header()
        is_current = read_json(self._receipt) == self._as_written(self._stamp())
        return Outcome(self.id, output.name, "done", skipped=True) if is_current else None

    def make(self, output: Output) -> Outcome:
        stamp, header = self._stamp(), self._header()
        with (patches := PatchPictures(self._cohort, self.id, header)):
            if self._as_shard:
                publish(
                    self.paths[0],
                    lambda file: self._shard(file, self._files(patches, header)),
                    output.folder.unfinished(self.id),
                )
            else:
                with storing(self._place):
                    make_folder(self._place)
                    for path in self.paths:
                        path.unlink()
                    for stem, content, _ in self._files(patches, header):
                        (self._place / f"{stem}.{self._kind}").write_bytes(content)
        write_json(self._receipt, self._as_written(stamp))
        return Outcome(self.id, output.name, "done")

    def _files(self, patches: PatchPictures, header: Header | None) -> Iterator[tuple[str, bytes, dict[str, object]]]:
        """Each patch's name, its picture, and what is known of it. Those that the features lack are left out."""
        lost, stems = set(), set()
        if header and self._folder:
            with opened(self._folder, self.id) as h5:
                lost = set(map(tuple, h5["failed_coords"][:].tolist()))
        patches.pixels.start_at(0)
        for position, (x, y) in enumerate(patches.coords.tolist()):
            if (x, y) not in lost:
                try:
                    picture = patches.picture(position)
                except ItemError as error:
                    raise UnitError(
                        error.cause, "Copy the slide again, or run extract, which leaves such patches out."
                    ) from error
                picture.save(
                    content := io.BytesIO(), "JPEG" if self._kind == "jpg" else "PNG", quality=95, compress_level=1
                )
                stems.add(stem := f"{x}_{y}_{position}" if f"{x}_{y}" in stems else f"{x}_{y}")
                yield stem, content.getvalue(), {"slide_id": self._place.name, "x": x, "y": y}

    def _shard(self, file: BinaryIO, files: Iterator[tuple[str, bytes, dict[str, object]]]) -> None:
        with tarfile.open(fileobj=file, mode="w") as tar:
            for stem, picture, about in files:
                for ending, content in ((self._kind, picture), ("json", json.dumps(about).encode())):
                    member = tarfile.TarInfo(f"{self._place.name}/{stem}.{ending}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
