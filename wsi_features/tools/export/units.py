"""One slide's export as a unit for the engine: its features, or its patches' pictures."""

import io
import json
import os
import re
import tarfile
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import imagecodecs
import numpy as np
from PIL import Image

from wsi_features.base.errors import ItemError, UnitError
from wsi_features.engine.events import Outcome
from wsi_features.engine.pool import OneStepUnit
from wsi_features.engine.units import Output
from wsi_features.evaluation.slide_answers import ShownPrediction, prediction_behind, read_predictions
from wsi_features.features.cohort import Cohort
from wsi_features.features.derived import stamp_of
from wsi_features.features.feature_sets import FeatureSet, PatchSet
from wsi_features.features.maps.map_set import BoundMap
from wsi_features.features.pictures.drawing import ranks
from wsi_features.features.pictures.feature_space import FeatureSpace
from wsi_features.features.pictures.patches import PatchPictures
from wsi_features.features.slide import CohortSlide
from wsi_features.store.files import make_folder, publish, read_json, storing, write_json
from wsi_features.store.gone import remove
from wsi_features.store.identity import digest
from wsi_features.store.index import state_of
from wsi_features.tools.export.formats import Format, SlideToWrite
from wsi_features.tools.export.names import distinct
from wsi_features.vectors.attention import attention_of, labels_in_models, ranking

_FORMATS_VERSION = 3  # files of an earlier one are written again
_START_AT_ZERO = ("aperio", "hamamatsu", "generic-tiff")
_MAY_START_ANYWHERE = ("mirax", "leica", "ventana", "philips", "zeiss", "dicom")  # vendors whose scans can have bounds


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What all the slides of one export share."""

    cohort: Cohort
    features: FeatureSet
    file_format: Format
    to: Path
    root: Path  # of the files, inside `to`
    encoder: str  # as the other tool calls it
    models: Mapping[str, Path]
    space: FeatureSpace

    @cached_property
    def maps(self) -> dict[str, BoundMap]:
        return self.cohort.map_set.of(self.features)

    @cached_property
    def predictions(self) -> dict[str, list[ShownPrediction]]:
        return read_predictions(self.models, self.cohort.table.patient_of)

    @cached_property
    def more_folders(self) -> list[Path]:
        """List the folders in which an export for QuPath has further files of some slides."""
        return [path for name in ("scene_*/", "outlines/*/", "scene_*/outlines/*/") for path in self.root.glob(name)]


class SlideExport(OneStepUnit):
    """The export of one slide, as a unit of work for the engine.

    Its receipt has the stamp of the features, and the sizes of what was written from them.
    """

    def __init__(self, patch_set: PatchSet, slide_id: str, receipt: Path) -> None:
        self.id = slide_id
        self._patch_set = patch_set
        self._receipt = receipt

    @property
    @abstractmethod
    def paths(self) -> list[Path]: ...

    @abstractmethod
    def _write(self, slide: CohortSlide, staging: Path) -> bool:
        """Write the files, and say whether they stay right for as long as the slide's features do."""

    def finished(self, output: Output) -> Outcome | None:
        slide = self._slide()
        is_current = self._receipt.exists() and read_json(self._receipt) == self._as_written(self._sources(slide))
        return Outcome(self.id, output.name, "done", skipped=True) if is_current else None

    def make(self, output: Output) -> Outcome:
        slide = self._slide()
        sources = self._sources(slide)
        if self._write(slide, output.folder.unfinished(self.id)):
            write_json(self._receipt, self._as_written(sources))
        return Outcome(self.id, output.name, "done")

    def remove(self) -> None:
        for path in [*self.paths, self._receipt]:
            if os.path.isfile(path):  # noqa: PTH113  False for a name too long
                remove(path)

    def _slide(self) -> CohortSlide:
        """Return the slide, or raise Empty or UnitError if it is not done."""
        if isinstance(self._patch_set, FeatureSet):
            return CohortSlide(self._patch_set, self.id, self._patch_set.file(self.id))
        outcome = self._patch_set.outcome(self.id)
        if outcome.state != "done":
            raise UnitError(f"{outcome.state}: {outcome.reason}".strip(": "), outcome.remedy)
        return CohortSlide(self._patch_set, self.id)

    def _sources(self, slide: CohortSlide) -> list[object]:
        bag = self._patch_set.out.bag(self.id)
        if slide.file is None:
            return [{}, None, state_of([bag])]
        # A file that was touched is read again, since it may have been damaged.
        return [stamp_of({self.id: [slide.file]}), slide.file.attributes, state_of([bag, slide.file.path])]

    def _as_written(self, sources: list[object]) -> str:
        """Make the receipt for the files as they are now."""
        sizes = [path.stat().st_size for path in self.paths if path.exists()]
        return digest([_FORMATS_VERSION, sources, sizes])


class FeaturesExport(SlideExport):
    def __init__(self, layout: Layout, slide_id: str, name: str) -> None:
        super().__init__(layout.features, slide_id, layout.to / ".exported" / f"{name}.json")
        self._layout = layout
        self._name = name
        self.unshown_models: set[str] = set()  # those that answered for the slide, but have no values for its patches

    @property
    def paths(self) -> list[Path]:
        layout = self._layout
        return [layout.root / file for file in layout.file_format.files(self._name, layout.encoder)]

    def _write(self, slide: CohortSlide, staging: Path) -> bool:
        layout = self._layout
        file = slide.file
        assert file
        if layout.file_format.needs_coords and not file.has_coords:
            raise UnitError("Its file does not say where its patches lie.", "Use a format that needs no coordinates.")
        if layout.file_format.needs_level0:
            file.require_level0()
        exported = SlideToWrite(
            name=self._name,
            encoder=layout.encoder,
            file=file,
            coords=slide.places[0],
            measures=slide.measures,
            maps={name: layout.cohort.map_set.scores(bound, self.id, file) for name, bound in layout.maps.items()},
            origins=lambda: self._origins(slide),
            values=lambda: self._patch_values(slide),
            overlap=(layout.features.recipe.patches.get("grid") or {}).get("overlap", 0),
            staging=staging,
        )
        layout.file_format.write(exported, self.paths)
        return layout.file_format.is_reusable

    def _sources(self, slide: CohortSlide) -> list[object]:
        return [*super()._sources(slide), {name: bound.map.identity for name, bound in self._layout.maps.items()}]

    def remove(self) -> None:
        super().remove()
        for folder in self._layout.more_folders:
            remove(folder / self.paths[0].name)

    def _origins(self, slide: CohortSlide) -> list[tuple[int, int]]:
        if slide.bag and slide.bag.scene_corners:
            return slide.bag.scene_corners
        return [self._corner(slide)]

    def _corner(self, slide: CohortSlide) -> tuple[int, int]:
        # QuPath counts from the corner of the scanned area.
        scanner = slide.attributes.get("scanner", "").lower()
        if scanner.startswith(_START_AT_ZERO):
            return 0, 0
        try:
            with slide.open() as opened:
                return opened.info.bounds[:2] if opened.info.bounds else (0, 0)
        except (UnitError, OSError) as error:
            if scanner.startswith(_MAY_START_ANYWHERE):
                raise UnitError(
                    "Only the slide tells where QuPath counts from, and it cannot be read.", "Give --slides."
                ) from error
        return 0, 0

    def _patch_values(self, slide: CohortSlide) -> dict[str, np.ndarray]:
        """Return each patch's cluster, and each model's attention to it and evidence from it."""
        layout = self._layout
        assert slide.file
        points, _ = layout.space.project(slide.file)
        values = {"cluster": layout.space.clusters(points)}
        predictions = layout.predictions.get(self.id, [])
        encoders = labels_in_models(layout.features)
        self.unshown_models = {prediction.folder for prediction in predictions if prediction.model[0] in encoders}
        for name, arrays in attention_of(layout.cohort, slide, layout.models).items():
            if "attention" in arrays:
                values[distinct(f"attention_{name}", values)] = arrays["attention"]
                values[distinct(f"attention_rank_{name}", values)] = ranks(ranking(arrays))
            prediction = prediction_behind(name, predictions)
            if prediction:
                self.unshown_models.discard(prediction.folder)
            if prediction and "evidence" in arrays:
                for class_name, column in prediction.evidence_columns.items():
                    title = f"evidence_{name}:{class_name}" if class_name else f"evidence_{name}"
                    values[distinct(title, values)] = arrays["evidence"][:, column]
        return values


class PicturesExport(SlideExport):
    """The export of one slide's patches as pictures. `place` is the slide's folder, or with `.tar` its shard."""

    def __init__(self, patch_set: PatchSet, slide_id: str, place: Path, as_shard: bool, kind: str) -> None:
        super().__init__(patch_set, slide_id, place.parent / ".exported" / f"{place.name}.json")
        self._place = place
        self._as_shard = as_shard
        self._kind = kind

    @property
    def paths(self) -> list[Path]:
        if self._as_shard:
            return [self._place.with_name(f"{self._place.name}.tar")]
        return sorted(
            path for path in self._place.glob(f"*.{self._kind}") if re.fullmatch(r"-?\d+_-?\d+(_\d+)?", path.stem)
        )

    def _write(self, slide: CohortSlide, staging: Path) -> bool:
        if slide.entry.tiles and slide.placed is None:
            raise UnitError("Its patches are pre-cut tiles without positions.", "Copy their files instead.")
        patches = PatchPictures(slide)
        with patches:
            wanted = {(x, y) for x, y in slide.places[0].tolist()}
            files = self._files(patches, wanted)
            if self._as_shard:
                publish(self.paths[0], lambda file: self._shard(file, files), staging)
                return True
            with storing(self._place):
                make_folder(self._place)
                for path in self.paths:
                    path.unlink()
                for stem, content, _ in files:
                    (self._place / f"{stem}.{self._kind}").write_bytes(content)
        return True

    def _files(
        self, patches: PatchPictures, wanted: set[tuple[int, int]]
    ) -> Iterator[tuple[str, bytes, dict[str, object]]]:
        """Yield each patch's name, its picture, and what is known of it."""
        stems = set()
        patches.pixels.start_at(0)
        for position, (x, y) in enumerate(patches.coords.tolist()):
            if (x, y) not in wanted:
                continue
            try:
                picture = patches.picture(position)
            except ItemError as error:
                remedy = "Copy the slide again, or run extract, which leaves such patches out."
                raise UnitError(error.cause, remedy) from error
            stem = f"{x}_{y}_{position}" if f"{x}_{y}" in stems else f"{x}_{y}"
            stems.add(stem)
            yield stem, _encoded(picture, self._kind), {"slide_id": self._place.name, "x": x, "y": y}

    def _shard(self, file: BinaryIO, files: Iterator[tuple[str, bytes, dict[str, object]]]) -> None:
        with tarfile.open(fileobj=file, mode="w") as tar:
            for stem, picture, about in files:
                for ending, content in ((self._kind, picture), ("json", json.dumps(about).encode())):
                    member = tarfile.TarInfo(f"{self._place.name}/{stem}.{ending}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))


def _encoded(picture: Image.Image, kind: str) -> bytes:
    if kind == "jpg":
        content = io.BytesIO()
        picture.save(content, "JPEG", quality=95)
        return content.getvalue()
    # Pillow tries every filter on every row, and looks for repeats, which tissue does not have.
    png = imagecodecs.PNG
    return bytes(imagecodecs.png_encode(np.asarray(picture), strategy=png.STRATEGY.RLE, filter=png.FILTER.PAETH))
