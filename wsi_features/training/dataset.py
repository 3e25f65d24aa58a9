"""A folder of features as a PyTorch dataset of bags."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import build, home_expanded, options_of, takes
from wsi_features.base.options.reading import Reading
from wsi_features.base.options.training import Design, Question
from wsi_features.engine.events import LeftOut, log_event, warner
from wsi_features.features.cohort import Cohort
from wsi_features.features.feature_sets import describe_left_out, usable
from wsi_features.features.kinds import require_alike
from wsi_features.features.samples import require_one_sample
from wsi_features.tables.cells import folded, is_blank, title_key
from wsi_features.tables.labels import Labels, read_column

if TYPE_CHECKING:
    import pandas as pd

    from wsi_features.training.study import Study

_warn = warner(log_event)
_OUTCOME_OPTIONS = ("time", "event", "since", "relabel", "task", "positive")
_FOLD_OPTIONS = ("per_slide", "folds", "hold_out_by", "fold_column", "test_on", "seed")
_STUDY_OPTIONS = (*_OUTCOME_OPTIONS, *_FOLD_OPTIONS)


class BagDataset(Dataset[dict[str, Any]]):
    """The finished slides, each as a dict of `slide_id`, `features`, `coords` and, with `label`, `label`.

    `out` is our output folder or another tool's, and `encoder` is needed only if it has several.
    `label` names a column. Numbers are taken as they are; text becomes an index into `classes`, which may be given.
    `slide_ids` chooses some of the slides.
    With `by`, such as "case_id", the slides that share its value form one bag, and `bags` lists each one's.
    Slides of unlike kinds, such as two stains, share a bag only if `pool` names their column.
    With `max_patches`, a larger bag gives a new random subset each time. `left_out` says why a slide is not here.

    With `training`, the folder of one, the bags are that training's patients, each with its outcome and its `fold`.
    So they are with any of `train`'s options for the outcome or the folds, such as `time`, `event`, `folds` or `seed`.
    For survival, a bag has `time` and `event`. See `splits` and `table`.
    """

    @takes(Reading, Question, Design, without=options_of(Question, Design).keys() - set(_STUDY_OPTIONS))
    def __init__(
        self,
        out: str | os.PathLike[str],
        encoder: str | None = None,
        *,
        label: str | None = None,
        max_patches: int | None = None,
        slide_ids: Collection[str] | None = None,
        classes: Sequence[object] | None = None,
        by: str | None = None,
        pool: str | Sequence[str] = (),
        training: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        if max_patches is not None and max_patches < 1:
            raise RunError(f"max_patches is {max_patches}.", "Give 1 or more, or None.")
        if classes is not None and (not label or isinstance(classes, str | set | frozenset)):
            raise RunError(
                "classes is a list of the values of label, in order.", "Give both, as in classes=['a', 'b']."
            )
        self._max_patches = max_patches
        self._study: Study | None = None
        self._values: dict[str, dict[str, Any]] = {}  # by key of an item, and then by bag
        study_options = [name for name in _STUDY_OPTIONS if options.get(name) is not None]
        if training is None and not study_options:
            self._take_slides(
                home_expanded(out),
                encoder,
                options,
                label=label,
                slide_ids=slide_ids,
                classes=classes,
                by=by,
                pool=pool,
            )
            return
        if slide_ids is not None or by not in (None, "case_id"):
            raise RunError(
                "With folds or times, the bags are a study's patients, so slide_ids and by do not apply.",
                "Choose patients with where, and name their column with patient_column.",
            )
        from wsi_features.training import shared_study  # plain bags need none of the training's libraries

        if training is None:
            class_names = [str(name) for name in classes] if classes else classes
            asked = {**options, "label": label, "classes": class_names, "pool": pool}
            self._take_study(shared_study.study_of_options(home_expanded(out), encoder, asked))
        elif study_options or classes:
            superfluous = study_options[0] if study_options else "classes"
            raise RunError("The training gives the outcome and the folds.", f"Leave out {superfluous}.")
        else:
            study = shared_study.study_of_training(home_expanded(out), encoder, home_expanded(training), options)
            if label and title_key(label) != title_key(study.question.name):
                raise RunError(f"{training} was trained for {study.question.name}.", "Leave out label.")
            self._take_study(study)

    def _take_study(self, study: "Study") -> None:
        cases = study.cases
        target = study.target
        assert study.folds
        columns = {"fold": study.folds.assigned[0], "label": target.values}
        if target.task == "survival":
            columns |= {"time": target.values, "event": target.events}
        self._study = study
        self._values = {key: dict(zip(cases.ids, values.tolist(), strict=True)) for key, values in columns.items()}
        self.classes = target.classes or None
        self.bags = dict(zip(cases.ids, cases.slides, strict=True))
        self.slide_ids = cases.slide_ids
        self.left_out = {slide.slide_id: slide.reason for slide in cases.all_left_out}
        (self._files,) = cases.files.values()
        self._names = list(self.bags)
        self._is_grouped = not cases.per_slide
        if cases.all_left_out:
            _warn(describe_left_out(cases.all_left_out))

    def _take_slides(
        self,
        out: Path,
        encoder: str | None,
        options: dict[str, Any],
        *,
        label: str | None,
        slide_ids: Collection[str] | None,
        classes: Sequence[object] | None,
        by: str | None,
        pool: str | Sequence[str],
    ) -> None:
        cohort = Cohort(out, build(Reading, options), log_event)
        features = cohort.feature_set(encoder)
        chosen, by_criteria = _chosen_slides(cohort, features.slide_ids, slide_ids, out)
        labels = _labels(cohort, chosen, label, classes) if label else Labels({})
        groups, without_group = _groups(cohort, chosen, by)
        pooled = [pool] if isinstance(pool, str) else pool
        require_alike(cohort.table, groups.values(), pooled, "A bag")
        available = usable([features], groups)
        require_one_sample(available.files[features].values(), pooled, "The dataset")
        left_out = [*available.left_out, *without_group]
        self.classes = labels.classes
        self.bags = {}
        for name, slides in available.groups.items():
            values = {labels.values[slide_id] for slide_id in slides if slide_id in labels.values}
            if len(values) > 1:
                raise RunError(f"The slides of {name} have different labels.", "Correct the list, or leave one out.")
            if label and not values:
                title = cohort.table.title(label)
                left_out += [LeftOut(slide_id, cohort.table.why_blank(slide_id, title)) for slide_id in slides]
            else:
                self.bags[name] = slides
                if values:
                    self._values.setdefault("label", {})[name] = values.pop()
        self.slide_ids = [slide_id for slides in self.bags.values() for slide_id in slides]
        self.left_out = {slide.slide_id: slide.reason for slide in [*by_criteria, *left_out]}
        self._files = available.files[features]
        self._names = list(self.bags)
        self._is_grouped = bool(by)
        if labels.warning:
            _warn(labels.warning_with_remedy("classes="))
        if left_out:
            _warn(describe_left_out(left_out))

    def splits(self) -> Iterator[tuple[list[int], list[int]]]:
        """Yield for each fold the indices of the bags to train on, and of those to test."""
        numbers = self._required_study().fold_numbers[0]
        for number in range(numbers.max() + 1):
            yield np.flatnonzero(numbers != number).tolist(), np.flatnonzero(numbers == number).tolist()

    def table(self) -> "pd.DataFrame":
        """Make a row for each tested bag, under its index. With your model's answers added, it suits `evaluate`."""
        import pandas as pd

        study = self._required_study()
        target = study.target
        table = pd.DataFrame({"case_id": study.cases.patients, "fold": list(self._values["fold"].values())})
        if study.cases.per_slide:
            table["slide_id"] = study.cases.ids
        table["label"] = np.array(target.classes)[target.values] if target.classes else target.values
        if target.task == "survival":
            table["event"] = target.events.astype(int)
        return table[study.is_scored].copy()

    def _required_study(self) -> "Study":
        if self._study is None:
            raise RunError("These bags have no folds.", "Give training=FOLDER, or folds=5.")
        return self._study

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> dict[str, Any]:
        name = self._names[index]
        files = [self._files[slide_id] for slide_id in self.bags[name]]
        counts = [file.count for file in files]
        is_sampled = self._max_patches is not None and sum(counts) > self._max_patches
        if not is_sampled:  # a sample is there to save reading the rest
            for file in files:
                file.check()
        tensors = {
            "features": _joined([file.mapped(0, file.count) for file in files]),
            "coords": _joined([file.coords() for file in files]),
        }
        if self._is_grouped:
            tensors["slide"] = torch.repeat_interleave(torch.tensor(counts))
        if is_sampled:
            rows = torch.randperm(sum(counts))[: self._max_patches].sort().values
            tensors = {key: values[rows] for key, values in tensors.items()}
        item = {"slide_id": name, **tensors, "features": tensors["features"].float()}
        return item | {key: values[name] for key, values in self._values.items()}

    @staticmethod
    def collate(items: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Pad the bags with zeros to the longest, and add a `mask` that is True for real patches."""
        batch: dict[str, Any] = {
            name: pad_sequence([item[name] for item in items], batch_first=True)
            for name in ("features", "coords", "slide")
            if name in items[0]
        }
        lengths = torch.tensor([len(item["coords"]) for item in items])
        batch["mask"] = torch.arange(int(lengths.max())) < lengths[:, None]
        batch["slide_id"] = [item["slide_id"] for item in items]
        if "fold" in items[0]:
            batch["fold"] = [item["fold"] for item in items]
        for name in ("label", "time", "event"):
            if name in items[0]:
                batch[name] = torch.tensor([item[name] for item in items])
        return batch


def _joined(arrays: list[np.ndarray]) -> torch.Tensor:
    if len(arrays) == 1 and arrays[0].flags.writeable:
        return torch.from_numpy(arrays[0])
    return torch.from_numpy(np.concatenate(arrays))


def _chosen_slides(
    cohort: Cohort, with_features: list[str], slide_ids: Collection[str] | None, out: Path
) -> tuple[list[str], list[LeftOut]]:
    """Return the slides that were asked for, and apart from them those that an exclusion or a condition leaves out."""
    unknown = set(slide_ids or ()) - set(with_features) - set(cohort.listed_ids)
    if unknown:
        raise RunError(
            f"{cohort.options.csv or out} has no slide {min(unknown, key=str)!r}.",
            "Give ids as text, without extensions.",
        )
    wanted = set(cohort.listed_ids if slide_ids is None else slide_ids)
    left_out = [slide for slides in cohort.left_out.values() for slide in slides if slide.slide_id in wanted]
    if slide_ids is None:
        return with_features, left_out
    gone = {slide.slide_id for slide in left_out}
    return [slide_id for slide_id in slide_ids if slide_id not in gone], left_out


def _groups(cohort: Cohort, chosen: list[str], by: str | None) -> tuple[dict[str, list[str]], list[LeftOut]]:
    """Group the slides into bags. One without a value of `by` is left out, since it may belong to any bag."""
    if not by:
        return {slide_id: [slide_id] for slide_id in chosen}, []
    group_of = cohort.table.group_of(by)
    groups: dict[str, list[str]] = {}
    left_out = []
    for slide_id in chosen:
        if slide_id in group_of:
            groups.setdefault(group_of[slide_id], []).append(slide_id)
        else:
            left_out.append(LeftOut(slide_id, cohort.table.why_blank(slide_id, by)))
    return groups, left_out


def _labels(cohort: Cohort, chosen: list[str], label: str, classes: Sequence[object] | None) -> Labels:
    title = cohort.table.title(label)
    cells = cohort.table.cells(title, chosen)
    whole = cohort.table.cells(title, cohort.all_ids)
    # By the whole cohort, so that a split that lacks a class numbers the others alike; unless its list has new words.
    stored = {folded(columns.get(title, "")) for columns in cohort.stored_columns.values()}
    has_new_words = cohort.options.csv and any(
        folded(cell) not in stored and not is_blank(cell) for cell in cells.values()
    )
    if classes is None and not (has_new_words and any(stored)):
        with suppress(RunError):  # the slide that is unclear may be one that was left out
            return read_column(title, whole | cells)
    return read_column(title, cells, classes)
