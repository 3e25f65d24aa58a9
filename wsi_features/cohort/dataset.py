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
from wsi_features.cohort.stored import Cohort, opened, sole_grid
from wsi_features.errors import RunError, UnitError, parsing, printable
from wsi_features.store.feature_files import map_pt
from wsi_features.store.feature_rows import REPAIR

_log = logging.getLogger("wsi_features")


class BagDataset(Dataset[dict[str, Any]]):
    """The finished slides, each as a dict of `slide_id`, `features`, `coords` and, with `label`, `label`.

    `label` names a column. Numbers are taken as they are; text becomes an index into `classes`, which may be given.
    `csv` is a list that chooses the slides, and whose columns go before the folder's.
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
        for text in filter(None, [*cohort.warnings, labels.warning]):
            _log.warning("%s", printable(text))
        for name, reason in list(self.left_out.items())[:1]:
            _log.warning("%s", printable(f"{len(self.left_out):,} slide(s) are in left_out, such as {name}: {reason}"))

    def __len__(self) -> int:
        return len(self.slide_ids)

    def __getitem__(self, index: int) -> dict[str, Any]:
        name = self.slide_ids[index]
        with opened(self._folder, name) as h5:
            coords = torch.from_numpy(h5["coords"][:])
            if self._folder.keeps_pt:
                with parsing(UnitError, f"{self._folder.pt(name)} is damaged", REPAIR):
                    features = map_pt(self._folder.pt(name))
            else:
                features = torch.from_numpy(h5["features"][:])
        if self._max_patches and len(features) > self._max_patches:
            rows = torch.randperm(len(features))[: self._max_patches].sort().values
            features, coords = features[rows], coords[rows]
        item = {"slide_id": name, "features": features.float(), "coords": coords}
        return item | {"label": self._labels[name]} if self._labels else item

    @staticmethod
    def collate(items: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Pads with zeros to the longest bag; `mask` is True for real patches."""
        batch: dict[str, Any] = {
            name: pad_sequence([item[name] for item in items], True) for name in ("features", "coords")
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
