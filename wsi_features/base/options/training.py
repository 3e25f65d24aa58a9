"""The options of train, predict and map."""

from dataclasses import MISSING, dataclass
from pathlib import Path

from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import option
from wsi_features.base.options.evaluating import DESCRIBE_HELP, SITE_HELP, SUBGROUP_HELP
from wsi_features.base.options.extracting import Machine

# Those of extract's options that predict takes too. The model's recipe decides the rest.
FOR_EXTRACTING = (
    "bags",
    "annotations",
    "weights",
    "precision",
    "trust_remote_code",
    "redo_changed",
    "backend",
    "batch_size",
    "tile_pattern",
)
_LARGEST = 2**31 - 1


@dataclass(frozen=True)
class Question:
    """The columns that say what is to be predicted."""

    label: tuple[str, ...] = option((), "a column of classes or numbers; each of several gets a folder", "COLUMN")
    time: tuple[str, ...] = option((), "for survival: the time to the event or to the last visit", "COLUMN")
    event: str | None = option(
        None, "for survival: 1 or dead if the event happened; or name that value", "COLUMN[=VALUE]"
    )
    since: str | None = option(None, "--time holds dates, which count from this one, in months", "COLUMN")
    relabel: tuple[str, ...] = option((), "merge or rename classes; OLD= leaves that class out", "OLD=NEW")
    task: str | None = option(
        None, "default: by the column's values", choices=("classification", "regression", "survival")
    )
    classes: tuple[str, ...] | None = option(None, "the classes in order; of two, the second is positive", "A,B")
    positive: str | None = option(
        None, "of two classes, the one to look for (default: by its name, or the rarer)", "CLASS"
    )

    @property
    def name(self) -> str:
        return self.label[0] if self.label else "survival"

    def require_sound(self) -> None:
        """Refuse options that ask no question, or that contradict each other."""
        has_label = bool(self.label)
        has_survival = bool(self.time and self.event)
        mixes_both = has_label and bool(self.time or self.event)
        if mixes_both or not (has_label or has_survival):
            raise RunError("Say what to predict.", "Give --label COLUMN, or for survival both --time and --event.")
        wrong_tasks = ("survival",) if has_label else ("classification", "regression")
        if self.task in wrong_tasks:
            raise RunError(f"--task cannot be {self.task!r} here.", "With --label, give classification or regression.")
        if self.since and not has_survival:
            raise RunError("--since is for survival.", "Give it with --time and --event.")
        if self.relabel and has_survival:
            raise RunError("--relabel is for the classes of --label.", "Name the event's value: --event COLUMN=VALUE.")


@dataclass(frozen=True)
class Selection(Machine):
    """Which features are used, and which groups of patients are looked at."""

    encoder: tuple[str, ...] = option((), "whose features (default: all); A+B adds the mean of their models", "NAME")
    site: tuple[str, ...] = option((), SITE_HELP, "COLUMN")
    subgroup: tuple[str, ...] = option((), SUBGROUP_HELP, "COLUMN")
    describe: tuple[str, ...] = option((), DESCRIBE_HELP, "COLUMN")
    horizon: float | None = option(None, "for survival: also give and judge the probability of the event by then", "T")
    pool: tuple[str, ...] = option((), "use slides of unlike kinds together, such as this column's stains", "COLUMN")


@dataclass(frozen=True)
class Design:
    """How the models are trained and tested."""

    model: tuple[str, ...] = option(("attention",), "what to train", choices=("attention", "linear"))
    vectors: str | None = option(
        None, "for linear: the slide vectors that aggregate made (default: the mean)", "METHOD"
    )
    covariate: tuple[str, ...] = option((), "adds a model of such columns alone, and one with the image too", "COLUMN")
    per_slide: bool = option(False, "each slide is a bag with its own label; patients still make the folds")
    folds: int | None = option(None, "default: 5", "N", limits=(2, _LARGEST))
    hold_out_by: str | None = option(None, "keep each of its values, such as each site, in one fold", "COLUMN")
    fold_column: str | None = option(None, "given folds; with train, test and perhaps val, a fixed split", "COLUMN")
    test_on: str | None = option(None, "a fixed split: test these patients, and train on the others", "CONDITION")
    repeats: int = option(1, "cross-validate so many times, with other folds and seeds", "N", limits=(1, 100))
    learning_curve: bool = option(False, "also train on a quarter, a half and three quarters of the training patients")
    seed: int = option(0, "of the folds and the training", "N", limits=(0, _LARGEST))
    epochs: int | None = option(
        None, "for attention: the most to train for (default: until it stops gaining)", "N", limits=(1, _LARGEST)
    )
    max_error: float | None = option(
        None, "two classes: refer unclear cases, so that at most this share of each is wrong", "F", limits=(0.001, 0.49)
    )
    overwrite: bool = option(False, "replace the training that --to holds")


@dataclass(frozen=True)
class MapMaking:
    """How a map is made. With none of the four ways, the stored map measures the slides again."""

    name: str = option(MISSING, "what to call the map", "NAME")
    learn: bool = option(False, "fit it to the drawn regions")
    undrawn: str | None = option(
        None, "the class of undrawn tissue, or unknown (default: Background if only one class is drawn)", "CLASS"
    )
    clusters: int | None = option(None, "find so many clusters", "K", limits=(2, 100))
    text: tuple[str, ...] = option((), "a class in words, for an encoder that shares a space with text", "PROMPT")
    source: Path | None = option(None, "apply a saved map.safetensors", "FILE", flags=("--from",))
    rename: tuple[str, ...] = option((), "give a class or a cluster another name", "OLD=NEW")
    pool: tuple[str, ...] = option((), "for --learn: slides that differ in this column are used together", "COLUMN")
    encoder: str | None = option(None, "which of the folder's encoders", "NAME")
    weights: str | None = option(None, "for --text: where the encoder's checkpoint is, if it has moved", "PATH")
    overwrite: bool = option(False, "replace the map of that name")


@dataclass(frozen=True)
class Predicting:
    """Which of a file's models are applied, and what extracting slides for them may need."""

    model: tuple[str, ...] = option((), "which of the trained models (default: all)", "NAME")
    relabel: tuple[str, ...] = option((), "give this cohort's classes the model's names; OLD= is not scored", "OLD=NEW")
    event: str | None = option(None, "this cohort's event, if it is not written as in training", "COLUMN[=VALUE]")
    quick: bool = option(False, "embed only as many patches as the answer needs")
    mpp: float | None = option(None, "µm per pixel of the slides or tiles that state none", "X", limits=(0.05, 9))
    new_patients: bool = option(False, "these are other people than the training's, even where their ids are the same")
    same_features: bool = option(False, "these features are made as the model's, though their files do not show it")
    tissue: str | None = option(None, "your own tissue model, if the training had one", "MODEL")
    artefacts: str | None = option(None, "the same, for artefacts", "MODEL")
    slide_encoder: str | None = option(None, "the same, for a slide encoder", "FILE.py:FUNCTION")
