"""An output folder as a PyTorch dataset of bags."""

import logging
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from wsi_features.cohort.labels import Labels, folded, is_blank, read_column
from wsi_features.cohort.patients import group_by_patient
from wsi_features.cohort.stored import Cohort, opened, sole_grid
from wsi_features.errors import RunError, UnitError, parsing, printable
from wsi_features.store.feature_files import map_pt
from wsi_features.store.feature_rows import REPAIR

_log = logging.getLogger("wsi_features")


class BagDataset(Dataset[dict[str, Any]]):
    """The finished slides, each as a dict of `slide_id`, `features`, `coords` and, with `label`, `label`.

    `label` names a column. Numbers are taken as they are; text becomes an index into `classes`, which may be given.
    `csv` is a list that chooses the slides, and whose columns go before the folder's.
    With `by`, such as "case_id", the slides that share its value form one bag, and `bags` lists each one's.
    With `max_patches`, a larger bag gives a new random subset each time. `left_out` says why a slide is not here.
    """

    def __init__(
        self,
        out: str | os.PathLike[str],
        encoder: str | None = None,
        *,
        label: str | None = None,
        max_patches: int | None = None,
        slide_ids: Collection[str] | None = None,
        classes: Sequence[object] | None = None,
        csv: str | os.PathLike[str] | None = None,
        id_column: str | None = None,
        by: str | None = None,
    ) -> None:
        cohort = Cohort(sole_grid(Path(out), encoder), None if csv is None else Path(csv), id_column)
        self._folder = cohort.folder(encoder)
        self._max_patches = max_patches
        known = cohort.slide_ids(self._folder)
        if max_patches is not None and max_patches < 1:
            raise RunError(f"max_patches is {max_patches}.", "Give 1 or more, or None.")
        if classes is not None and (not label or isinstance(classes, str | set | frozenset)):
            raise RunError(
                "classes is a list of the values of label, in order.", "Give both, as in classes=['a', 'b']."
            )
        if unknown := set(slide_ids or ()) - set(known):
            raise RunError(
                f"{csv or out} has no slide {min(unknown, key=str)!r}.", "Give ids as text, without extensions."
            )
        chosen = known if slide_ids is None else list(slide_ids)
        labels = _labels(cohort, cohort.all_ids(self._folder), chosen, label, classes) if label else Labels({})
        self.classes, self._labels = labels.classes, labels.values
        self.slide_ids: list[str] = []
        self.left_out: dict[str, str] = {}
        for name in chosen:
            if (outcome := cohort.standing(self._folder, name).outcome).state != "done":
                self.left_out[name] = outcome.reason or outcome.state
            elif label and name not in self._labels:
                self.left_out[name] = f"It has no {label}."
            else:
                self.slide_ids.append(name)
        self.bags = self._grouped(cohort, chosen, by) if by else {name: [name] for name in self.slide_ids}
        self._names, self._by = list(self.bags), by
        self.slide_ids = [name for slides in self.bags.values() for name in slides]
        for text in filter(None, [*cohort.warnings, labels.warning]):
            _log.warning("%s", printable(text))
        for name, reason in list(self.left_out.items())[:1]:
            _log.warning("%s", printable(f"{len(self.left_out):,} slide(s) are in left_out, such as {name}: {reason}"))

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> dict[str, Any]:
        slides = self.bags[name := self._names[index]]
        parts = [self._read(slide_id) for slide_id in slides]
        features, coords = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
        tensors = {"features": features, "coords": coords}
        if self._by:
            tensors["slide"] = torch.repeat_interleave(torch.tensor([len(own) for _, own in parts]))
        if self._max_patches and len(features) > self._max_patches:
            rows = torch.randperm(len(features))[: self._max_patches].sort().values
            tensors = {key: values[rows] for key, values in tensors.items()}
        item = {"slide_id": name, **tensors, "features": tensors["features"].float()}
        return item | {"label": self._labels[slides[0]]} if self._labels else item

    def _read(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        with opened(self._folder, name) as h5:
            coords = torch.from_numpy(h5["coords"][:])
            if not self._folder.keeps_pt:
                return torch.from_numpy(h5["features"][:]), coords
        with parsing(UnitError, f"{self._folder.pt(name)} is damaged", REPAIR):
            return map_pt(self._folder.pt(name)), coords

    def _grouped(self, cohort: Cohort, chosen: list[str], by: str) -> dict[str, list[str]]:
        """A bag that would lack one of its slides is left out whole. A slide without tissue is not missed."""
        table, bags = {name: cohort.entry(name).columns for name in chosen}, {}
        for name, slides in group_by_patient(table, cohort.title(by), cohort.warnings.append).items():
            usable = [slide for slide in slides if slide not in self.left_out]
            if len({self._labels.get(slide) for slide in usable}) > 1:
                raise RunError(f"The slides of {name} have different labels.", "Correct the list, or leave one out.")
            absent = [slide for slide in slides if slide in self.left_out]
            if missed := [slide for slide in absent if cohort.standing(self._folder, slide).outcome.state != "empty"]:
                self.left_out |= dict.fromkeys(usable, f"{missed[0]}, which has the same {by}, is left out.")
            elif usable:
                bags[name] = usable
        return bags

    @staticmethod
    def collate(items: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Pads with zeros to the longest bag; `mask` is True for real patches."""
        batch: dict[str, Any] = {
            name: pad_sequence([item[name] for item in items], True)
            for name in ("features", "coords", "slide")
            if name in items[0]
        }
        lengths = torch.tensor([len(item["coords"]) for item in items])
        batch |= {
            "mask": torch.arange(int(lengths.max())) < lengths[:, None],
            "slide_id": [item["slide_id"] for item in items],
        }
        return batch | {"label": torch.tensor([item["label"] for item in items])} if "label" in items[0] else batch


def _labels(
    cohort: Cohort, everyone: list[str], chosen: list[str], label: str, classes: Sequence[object] | None
) -> Labels:
    title = cohort.title(label)
    own, whole = ({name: cohort.entry(name).columns.get(title, "") for name in ids} for ids in (chosen, everyone))
    stored = {folded(columns.get(title, "")) for columns in cohort.stored_columns.values()}
    # By the whole cohort, so that a split that lacks a class numbers the others alike; unless it has words of its own.
    if classes is None and all(folded(cell) in stored or is_blank(cell) for cell in own.values()):
        with suppress(RunError):  # the slide that is unclear may be one that was left out
            return read_column(title, whole | own)
    return read_column(title, own, classes)
