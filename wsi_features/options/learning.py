"""The options of train and predict."""

from dataclasses import dataclass

from wsi_features.options.declaring import option
from wsi_features.options.extracting import Machine

_LARGEST = 2**31 - 1


@dataclass(frozen=True)
class Question:
    """The columns that say what is to be predicted."""

    label: str | None = option(None, "a column of classes or numbers", "COLUMN")
    time: str | None = option(None, "for survival: the time to the event or to the last visit", "COLUMN")
    event: str | None = option(None, "for survival: 1 if the event happened, and 0 if not", "COLUMN")
    task: str | None = option(
        None, "default: by the column's values", choices=("classification", "regression", "survival")
    )
    classes: tuple[str, ...] | None = option(None, "the classes in order; of two, the second is positive", "A,B")

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.label, self.time, self.event) if name]


@dataclass(frozen=True)
class Selection(Machine):
    """Which features are used, and what is checked."""

    encoder: tuple[str, ...] = option((), "whose features (default: all in the folder)", "NAME")
    site: tuple[str, ...] = option((), "a column to check as a site is", "COLUMN")


@dataclass(frozen=True)
class Design:
    """How the models are trained and tested."""

    model: tuple[str, ...] = option(("attention",), "what to train", choices=("attention", "linear"))
    vectors: str | None = option(
        None, "for linear: the slide vectors that aggregate made (default: the mean)", "METHOD"
    )
    folds: int | None = option(None, "default: 5", "N", limits=(2, _LARGEST))
    hold_out_by: str | None = option(None, "keep each of its values, such as each site, in one fold", "COLUMN")
    fold_column: str | None = option(None, "take the folds from this column", "COLUMN")
    seed: int = option(0, "of the folds and the training", "N", limits=(0, _LARGEST))
    epochs: int | None = option(
        None, "for attention (default: 20, or more for few patients)", "N", limits=(1, _LARGEST)
    )
    overwrite: bool = option(False, "replace the training that --to holds")
