"""Cross-validation by patient. A fold's model is saved as soon as it is trained, so a kill loses at most one."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from wsi_features.cohort.derived import record_use
from wsi_features.cohort.reader import Cohort
from wsi_features.encoders.backends.devices import choose_devices
from wsi_features.engine.events import Emit, Note
from wsi_features.errors import RunError
from wsi_features.learning import linear
from wsi_features.learning.bags import PatientBags
from wsi_features.learning.evaluation import Arm, Evaluation, patient_vectors
from wsi_features.learning.folds import duplicates, make_folds
from wsi_features.learning.model_folder import ModelFolder, State
from wsi_features.learning.patients import Patients, finished_patients, read_target
from wsi_features.learning.targets import Target
from wsi_features.options.learning import Design, Question, Selection
from wsi_features.store.files import read_json, update_json
from wsi_features.store.identity import digest
from wsi_features.store.recipe import FORMAT_VERSION

MODELS = ("attention", "linear")


def train(cohort: Cohort, to: Path, question: Question, selection: Selection, design: Design, emit: Emit) -> Evaluation:
    _require_sound(question, design)
    folder, warnings = ModelFolder(to), list[str]()
    folder.require_free(folder.training)
    sets = [item for item in cohort.feature_sets(selection.encoder) if item.recipe.pooling != "tokens"]
    if not sets:
        raise RunError(f"{cohort.root} holds only token grids.", "Extract pooled features.")
    everyone, found = finished_patients(cohort, sets, warnings)
    rows, target = read_target(everyone, question, warnings)
    named = " and ".join(question.columns)
    if not len(rows):
        raise RunError(f"No patient has a value in {named}.", "Fill it in, and give that list with --csv.")
    if unlabelled := sorted(set(everyone.ids) - set((patients := everyone.only(rows)).ids)):
        warnings.append(f"{len(unlabelled):,} patient(s) have no {named}, and are left out, such as {unlabelled[0]}.")
    folds = make_folds(patients, target, design.folds, design.seed, design.hold_out_by, design.fold_column)
    sites = patients.sites([*selection.site, *filter(None, [design.hold_out_by])], scanners(found.files[sets[0]]))
    study = _study(question, design, patients, target, folds)
    is_new = _require_same_study(folder, study, design.overwrite)
    device = choose_devices(selection.device, warnings.append)[0] if "attention" in design.model else "cpu"
    emit(Note(f"{len(rows):,} patients, {len(set(folds))} folds, {_described(target, named)}"))

    every_bags = [PatientBags(item, found.files[item], patients.slides, emit) for item in sets]
    warnings += duplicates(patients, every_bags)
    vectors = {bags: patient_vectors(cohort, bags, design.vectors) for bags in every_bags if "linear" in design.model}
    stamps = {
        (bags, model): digest(
            [study, bags.fingerprints, model, digest(vectors[bags].tolist()) if model == "linear" else design.epochs]
        )
        for bags in every_bags
        for model in dict.fromkeys(design.model)
    }
    if is_new or design.overwrite:
        folder.clear()
    arms = [
        {"encoder": bags.features.label, "model": model, "stamp": stamp, "width": bags.width, **bags.features.identity}
        for (bags, model), stamp in stamps.items()
    ]
    fingerprints = sorted({item for bags in every_bags for own in bags.fingerprints.values() for item in own})
    record = {"format_version": FORMAT_VERSION, "study": study, "arms": arms, "vectors": design.vectors}
    update_json(
        folder.training,
        record | {"patient_column": cohort.options.patient_column, "fingerprints": fingerprints},
        folder.work,
    )

    record_use(sets, to)
    validation = _CrossValidation(folder, target, folds, design, device, emit)
    results = [validation.run(bags, model, vectors.get(bags), stamp) for (bags, model), stamp in stamps.items()]
    return Evaluation(
        folder,
        named,
        patients,
        np.arange(len(rows)),
        target,
        folds,
        sites,
        results,
        warnings,
        device,
        design.vectors,
        cohort,
        f"with each {design.hold_out_by or 'patient'} in one fold",
    )


def scanners(files: dict[str, Any]) -> dict[str, str]:
    return {name: file.attributes.get("scanner", "") for name, file in files.items()}


@dataclass(frozen=True)
class _CrossValidation:
    folder: ModelFolder
    target: Target
    folds: np.ndarray
    design: Design
    device: str
    emit: Emit

    def run(self, bags: PatientBags, model: str, vectors: np.ndarray | None, stamp: str) -> Arm:
        names, encoder = sorted(set(self.folds)), bags.features.label
        outputs = np.empty((len(self.folds), len(self.target.classes) or 1))
        for number, fold in enumerate(names):
            tested, path = self.folds == fold, self.folder.fold(encoder, model, number)
            title = f"{encoder}, {model}: fold {number + 1} of {len(names)}"
            slides = [name for row in np.flatnonzero(tested) for name in bags.slides[row]] * (model == "attention")
            state = self.folder.finished_fold(path, stamp)
            if state is None or not all(self.folder.attention(encoder, name).exists() for name in slides):
                if model == "attention":
                    state = self._attention(bags, fold, title, self.design.seed + number)
                else:
                    assert vectors is not None
                    state = linear.fit(vectors[~tested], self.target.of(~tested))
                    state["tested"] = linear.apply_to(state, vectors[tested])
                if not np.isfinite(state["tested"]).all():
                    raise RunError(f"{title} gave values that are not finite.", "Check the features and the labels.")
                self.folder.save_fold(path, state, stamp)
                self.emit(Note(f"{title} is trained"))
            else:
                self.emit(Note(f"{title} is done already"))
            outputs[tested] = state["tested"]
        bags.forget()
        return Arm(bags, model, self.target.predictions(outputs))

    def _attention(self, bags: PatientBags, fold: str, title: str, seed: int) -> State:
        from wsi_features.learning import attention

        known = np.flatnonzero(self.folds != fold)
        epochs = self.design.epochs or attention.epochs_for(len(known), self.target.task)
        state = attention.fit(
            bags, known, self.target.of(known), bags.scaling(known), epochs, seed, self.device, lambda: None
        )
        network, outputs = attention.Network.restored(state, self.device), []
        for patient in np.flatnonzero(self.folds == fold).tolist():
            answer, scores = network.apply_to(bags.blocks(patient))
            self.folder.save_attention(bags, patient, scores, fold)
            outputs.append(answer)
        return state | {"tested": np.stack(outputs)}


def _study(question: Question, design: Design, patients: Patients, target: Target, folds: np.ndarray) -> dict[str, Any]:
    """All that the models of one folder must share."""
    return {
        "question": asdict(question) | {"task": target.task, "classes": target.classes or None},
        "seed": design.seed,
        "patients": dict(zip(patients.ids, patients.slides, strict=True)),
        "labels": digest([target.values.tolist(), target.events.tolist()]),
        "folds": folds.tolist(),
    }


def _require_same_study(folder: ModelFolder, study: dict[str, Any], overwrite: bool) -> bool:
    """Says whether it is another study than the folder's."""
    stored = (read_json(folder.training) or {}).get("study", {})
    changed = [name for name in study if stored.get(name) != study[name]]
    if changed and not overwrite and any(folder.root.glob("models/**/fold_*.safetensors")):
        raise RunError(
            f"{folder.root} holds another training: its {', '.join(changed)} differ.",
            "Give --to a new folder, or replace it with --overwrite.",
        )
    return bool(changed)


def _described(target: Target, named: str) -> str:
    if target.classes:
        counts = ", ".join(
            f"{name} {count:,}" for name, count in zip(target.classes, np.bincount(target.values), strict=True)
        )
        return f"classification of {named} ({counts})"
    return f"regression of {named}" if target.task == "regression" else f"survival, with {target.events.sum():,} events"


def _require_sound(question: Question, design: Design) -> None:
    if not (question.time and question.event and not question.label) and not (
        question.label and len(question.columns) == 1
    ):
        raise RunError("Say what to predict.", "Give --label COLUMN, or for survival both --time and --event.")
    if question.task not in (None, *(["classification", "regression"] if question.label else ["survival"])):
        raise RunError(f"--task cannot be {question.task!r} here.", "With --label, give classification or regression.")
    if not design.model or set(design.model) - set(MODELS):
        raise RunError(f"--model cannot be {list(design.model)}.", f"Choose from {', '.join(MODELS)}.")
    for name, least in (("folds", 2), ("epochs", 1), ("seed", 0)):
        if (value := getattr(design, name)) is not None and not least <= value < 2**31:
            raise RunError(f"--{name} {value} is out of range.", f"Give {least} or more.")
    if design.fold_column and (design.folds or design.hold_out_by):
        raise RunError("--fold-column gives the folds already.", "Leave out --folds and --hold-out-by.")
    if design.vectors and "linear" not in design.model:
        raise RunError("--vectors are for the linear probe.", "Add --model linear.")
