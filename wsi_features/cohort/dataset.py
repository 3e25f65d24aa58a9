"""An output folder as a PyTorch dataset of bags."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from wsi_features.cohort.features import choose_folder
from wsi_features.cohort.status import slide_ids as stored_ids
from wsi_features.cohort.status import state_of
from wsi_features.cohort.stored import opened
from wsi_features.errors import RunError
from wsi_features.store.folder import OutputFolder

_NO_LABEL = ("", "NA", "N/A", "#N/A", "nan", "NaN")


class BagDataset(Dataset[dict[str, Any]]):
    """The finished slides, each as a dict of `slide_id`, `features`, `coords` and, with `label`, `label`.

    `label` names a column of the list. Numbers are taken as they are; text becomes an index into `classes`.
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
    ) -> None:
        self._folder = choose_folder(Path(out), encoder)
        self._max_patches = max_patches
        columns = {row["slide_id"]: row["columns"] for row in OutputFolder(Path(out)).listed()}
        known = stored_ids(self._folder, columns)
        if max_patches is not None and max_patches < 1:
            raise RunError(f"max_patches is {max_patches}.", "Give 1 or more, or None.")
        if unknown := set(slide_ids or ()) - set(known):
            raise RunError(f"{out} has no slide {min(unknown, key=str)!r}.", "Give ids as text, without extensions.")
        if label and not any(label in row for row in columns.values()):
            titles = ", ".join(sorted({title for row in columns.values() for title in row})) or "none"
            raise RunError(f"The list has no column {label!r}.", f"Its label columns are: {titles}.")
        # Of the whole list, so that a split that lacks a class numbers the others alike.
        texts = {name: row[label] for name, row in columns.items() if label and row.get(label, "") not in _NO_LABEL}
        self.classes, self._labels = _encoded(texts)
        self.slide_ids: list[str] = []
        self.left_out: dict[str, str] = {}
        for name in known if slide_ids is None else slide_ids:
            if (outcome := state_of(self._folder, name)).state != "done":
                self.left_out[name] = outcome.reason or outcome.state
            elif label and name not in texts:
                self.left_out[name] = f"It has no {label}."
            else:
                self.slide_ids.append(name)

    def __len__(self) -> int:
        return len(self.slide_ids)

    def __getitem__(self, index: int) -> dict[str, Any]:
        name = self.slide_ids[index]
        features = torch.load(self._folder.pt(name), weights_only=True, mmap=True)
        with opened(self._folder, name) as h5:
            coords = torch.from_numpy(h5["coords"][:])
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


def _encoded(texts: dict[str, str]) -> tuple[list[str] | None, dict[str, float]]:
    with suppress(ValueError):
        numbers = {name: float(text.replace(",", ".")) for name, text in texts.items()}
        whole = all(number.is_integer() for number in numbers.values())
        return None, {name: int(number) if whole else number for name, number in numbers.items()}
    classes = sorted(set(texts.values()))
    return classes, {name: classes.index(text) for name, text in texts.items()}
