"""Which features each method is run on, and where its vectors go."""

import threading
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from wsi_features.base.errors import RunError
from wsi_features.base.options.extracting import Vectors
from wsi_features.base.options.reading import Reading
from wsi_features.encoders.backends.devices import choose_devices
from wsi_features.encoders.catalogue import hub
from wsi_features.encoders.catalogue.names import checkpoints_of
from wsi_features.encoders.catalogue.presets import canonical_name, presets
from wsi_features.encoders.slide.methods import Method, Needs, variants_of
from wsi_features.encoders.slide.resolve import SlideEncoder
from wsi_features.encoders.slide.rows import Summarise
from wsi_features.engine.events import Emit, LeftOut, Loading, Note, warner
from wsi_features.features.cohort import Cohort
from wsi_features.features.feature_file import FeatureFile
from wsi_features.features.feature_sets import FeatureSet, describe_left_out
from wsi_features.features.kinds import require_alike
from wsi_features.features.samples import require_one_sample
from wsi_features.store.exclusions import read_exclusions
from wsi_features.store.files import read_json, update_json
from wsi_features.store.identity import digest
from wsi_features.store.vector_files import is_another_tools
from wsi_features.vectors.groups import groups_of, has_user_table, splitting_conditions, where_in_name
from wsi_features.vectors.reading import has_same_choice
from wsi_features.vectors.unit import VectorOutput


class VectorPlan:
    """The methods of a run of `aggregate`, which are checked when the plan is made. Only `record` writes."""

    def __init__(self, options: Vectors, device: str, emit: Emit) -> None:
        self._options = options
        self._device = device
        self._emit = emit
        self._checkpoints = checkpoints_of(list(options.methods), options.method_weights)
        self._models: dict[tuple[str, str | None, int], Summarise] = {}
        self._models_lock = threading.Lock()
        self.variants = {spec: variants_of(spec) for spec in options.methods}

    @cached_property
    def device(self) -> str:
        if all(variants[0].streams for variants in self.variants.values()):
            return "cpu"
        return choose_devices(self._device, warner(self._emit))[0]

    def encoder(self, spec: str, method: Method) -> SlideEncoder:
        """Fetch and identify the weights of a method, which the user gave as `spec`."""
        encoder = SlideEncoder(method, spec, self._checkpoints.get(spec))
        _ = encoder.identity  # computed now, so that missing weights stop the run before any work
        return encoder

    def outputs(self, out: Path, reading: Reading, overwrite: bool) -> list[VectorOutput]:
        """Plan a table of vectors for each method and each choice of features that it takes."""
        cohort = Cohort(out, reading, self._emit)
        outputs: list[VectorOutput] = []
        for spec in self.variants:
            outputs += self._outputs_of(spec, cohort, out)
        if len({output.folder.root for output in outputs}) < len(outputs):
            raise RunError("Two of the methods have the same name.", "Give each function a name of its own.")
        for output in outputs:
            _require_same_recipe(output, overwrite)
        return outputs

    def record(self, outputs: list[VectorOutput]) -> None:
        """Write each output's recipe to its folder."""
        for output in outputs:
            update_json(output.folder.recipe_path, output.recipe, output.folder.work)

    def _outputs_of(self, spec: str, cohort: Cohort, out: Path) -> list[VectorOutput]:
        variants = self.variants[spec]
        departures: list[str] = []
        matches = []
        for method in variants:
            for inputs in self._fitting_inputs(cohort, method, departures):
                matches.append((method, inputs))
        if not matches:
            raise _refusal(variants, out, departures)
        if spec in self._checkpoints and len({method.repo for method, _ in matches}) > 1:
            raise RunError(f"{spec} has other weights for each encoder of {out}.", "Choose one with --encoder.")
        return [self._output(cohort, self.encoder(spec, method), inputs) for method, inputs in matches]

    def _fitting_inputs(self, cohort: Cohort, method: Method, departures: list[str]) -> Iterator[list[FeatureSet]]:
        """Yield each choice of features that the method takes. What the cohort has instead goes into `departures`."""
        encoder = self._options.of_encoder
        candidates = cohort.feature_sets([encoder] if encoder else [])
        if method.needs is None:
            for features in candidates:
                if features.recipe.pooling == "tokens":
                    departures.append(f"{features.name} holds token grids")
                else:
                    yield [features]
            return
        for inputs in product(*_fitting_by_encoder(cohort, method.needs, departures)):
            share_a_grid = len({features.grid for features in inputs}) == 1
            if share_a_grid and set(inputs) & set(candidates):
                yield list(inputs)

    def _output(self, cohort: Cohort, encoder: SlideEncoder, inputs: list[FeatureSet]) -> VectorOutput:
        options = self._options
        method = encoder.method
        last = inputs[-1]  # the vectors are stored with these features
        by = options.by
        if by:
            by = cohort.table.find_title(by) or by
        if method.needs and not _has_known_origin(last):
            text = f"{method.name} was trained on {method.needs}. Nothing shows whether {last.name} was made so."
            self._emit(Note(text, warning=True))
        recipe = self._recipe(cohort, encoder, inputs, by)
        name = method.name + where_in_name(recipe.get("where", []))
        if by:
            name += f"-by-{options.by}"
        folder = last.vectors(name)
        stored = read_json(folder.recipe_path)
        if isinstance(stored, dict) and has_same_choice(cohort, last, stored):  # however its classes were typed
            recipe |= {key: stored[key] for key in last.choice}
        files: list[FeatureFile] = []
        for features in inputs:
            files += features.whole.files().values()
        require_one_sample(files, options.pool, "The table of vectors")
        return VectorOutput(
            folder=folder,
            grid=last.grid,
            inputs=inputs,
            method=method,
            recipe=recipe,
            published=hub.origin_of(encoder.files[0]) if encoder.files else {},
            groups=self._groups(cohort, last.slide_ids, by),
            has_user_table=has_user_table(cohort),
            is_narrowed=has_user_table(cohort) or bool(cohort.options.where),
            excluded=read_exclusions(cohort.root).keys(),
            model=lambda width: self.model(encoder, width),
        )

    def _recipe(
        self, cohort: Cohort, encoder: SlideEncoder, inputs: list[FeatureSet], by: str | None
    ) -> dict[str, Any]:
        """Gather all that decides the values of the vectors."""
        digests = {features.name: digest(features.recipe.digest)[:16] for features in inputs}
        recipe: dict[str, Any] = {"method": encoder.method.name, **encoder.identity, "features": digests}
        recipe.update(inputs[-1].choice)
        if by:
            recipe["by"] = by
        if self._options.max_patches:
            recipe["max_patches"] = self._options.max_patches
        where = splitting_conditions(cohort, by)
        if where:
            recipe["where"] = where
        return recipe

    def _groups(self, cohort: Cohort, slide_ids: list[str], by: str | None) -> dict[str, list[str]]:
        """Return the slides of each vector, by the vector's id."""
        if by is None:
            return {slide_id: [slide_id] for slide_id in slide_ids}
        group_of = cohort.table.group_of(by)
        left_out = [LeftOut(name, cohort.table.why_blank(name, by)) for name in slide_ids if name not in group_of]
        if left_out:
            self._emit(Note(describe_left_out(left_out), warning=True))
        groups = groups_of(cohort, by, slide_ids)
        require_alike(cohort.table, groups.values(), [by, *self._options.pool], f"A vector by {by}")
        in_listed_order = [group_of[name] for name in slide_ids if name in group_of]
        return {group: groups[group] for group in in_listed_order}

    def model(self, encoder: SlideEncoder, width: int) -> Summarise:
        """Return the model for features of that width, loading it the first time."""
        key = (encoder.spec, encoder.method.repo, width)
        with self._models_lock:
            if key not in self._models:
                self._emit(Loading(True))
                self._models[key] = encoder.load(width, self.device)
                self._emit(Loading(False))
            return self._models[key]


def _fitting_by_encoder(cohort: Cohort, needs: Needs, departures: list[str]) -> list[list[FeatureSet]]:
    """List the features that can serve for each encoder in `needs`, and describe every set in `departures`."""
    by_encoder: list[list[FeatureSet]] = [[] for _ in needs.encoders]
    for features in cohort.feature_sets():
        faults = []
        for name, fitting in zip(needs.encoders, by_encoder, strict=True):
            if canonical_name(features.recipe.encoder) == name:
                faults = list(needs.departures(name, features.recipe))
                if not faults:
                    fitting.append(features)
            elif features.could_be(presets()[name]) and len(needs.encoders) == 1:
                fitting.append(features)
        departures.append(f"{features.name} with {' and '.join(faults)}" if faults else features.name)
    return by_encoder


def _has_known_origin(features: FeatureSet) -> bool:
    """Whether we made the features, or another tool has recorded their grid and its extractor."""
    return features.is_ours or bool(features.recipe.patches["grid"] and features.identity.get("extractor"))


def _refusal(variants: list[Method], out: Path, departures: list[str]) -> RunError:
    """Explain why none of the features in `out` suit a method."""
    name = variants[0].name
    has = ", ".join(dict.fromkeys(departures))
    if not variants[0].needs:
        return RunError(f"{name} needs one row for each patch, but {has}.", "Extract pooled features.")
    trained_on = ", or ".join(str(method.needs) for method in variants)
    return RunError(
        f"{name} was trained on {trained_on}, but {out} has {has}.",
        f"Make the right features with: wsi-features extract --csv LIST --out NEW_FOLDER --slide-encoder {name}",
    )


def _require_same_recipe(output: VectorOutput, overwrite: bool) -> None:
    folder = output.folder
    if is_another_tools(folder.table):
        raise RunError(f"{folder.table} is not ours, and would be replaced.", "Move it away.")
    stored = read_json(folder.recipe_path)
    differs = isinstance(stored, dict) and stored != output.recipe
    if differs and not overwrite and any(folder.root.glob("*.h5")):
        changed = [name for name in stored | output.recipe if stored.get(name) != output.recipe.get(name)]
        raise RunError(
            f"{folder.table} was made with other settings: its {' and '.join(changed)} differ.",
            f"Use those in {folder.recipe_path}, or replace all of its vectors with --overwrite.",
        )
