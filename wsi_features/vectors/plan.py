"""Which features each method is run on, and where its vectors go."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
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
from wsi_features.encoders.slide.methods import Method, variants_of
from wsi_features.encoders.slide.resolve import SlideEncoder
from wsi_features.encoders.slide.rows import Summarise
from wsi_features.engine.events import Emit, LeftOut, Loading, Note, warner
from wsi_features.features.cohort import Cohort
from wsi_features.features.feature_sets import FeatureSet, describe_left_out
from wsi_features.features.kinds import require_alike
from wsi_features.features.samples import require_one_sample
from wsi_features.store.exclusions import read_exclusions
from wsi_features.store.files import read_json, update_json
from wsi_features.store.identity import digest
from wsi_features.store.vector_files import is_another_tools
from wsi_features.vectors.groups import groups_of, has_own_table, splitting_conditions, where_in_name
from wsi_features.vectors.reading import has_same_choice
from wsi_features.vectors.unit import VectorOutput


class VectorPlan:
    """A plan checks its methods when it is made. Only `record` writes."""

    def __init__(self, options: Vectors, device: str, emit: Emit) -> None:
        self._options, self._device, self._emit = options, device, emit
        self._checkpoints = checkpoints_of(list(options.methods), options.method_weights)
        self._models: dict[tuple[str, str | None, int], Summarise] = {}
        self._loading = threading.Lock()
        self.variants = {given: variants_of(given) for given in options.methods}

    @cached_property
    def device(self) -> str:
        streams = all(variants[0].streams for variants in self.variants.values())
        return "cpu" if streams else choose_devices(self._device, warner(self._emit))[0]

    def encoder(self, given: str, method: Method) -> SlideEncoder:
        """Fetch and identify the method's weights."""
        encoder = SlideEncoder(method, given, self._checkpoints.get(given))
        _ = encoder.identity
        return encoder

    def outputs(self, out: Path, reading: Reading, overwrite: bool) -> list[VectorOutput]:
        cohort, outputs = Cohort(out, reading, self._emit), []
        for given, variants in self.variants.items():
            departures: list[str] = []
            found = [(method, sets) for method in variants for sets in self._fitting(cohort, method, departures)]
            if not found:
                raise _refusal(variants, out, departures)
            if given in self._checkpoints and len({method.repo for method, _ in found}) > 1:
                raise RunError(f"{given} has other weights for each encoder of {out}.", "Choose one with --encoder.")
            outputs += [self._output(cohort, self.encoder(given, method), sets) for method, sets in found]
        if len({output.folder.root for output in outputs}) < len(outputs):
            raise RunError("Two of the methods have the same name.", "Give each function a name of its own.")
        for output in outputs:
            _require_same_recipe(output, overwrite)
        return outputs

    def record(self, outputs: list[VectorOutput]) -> None:
        for output in outputs:
            update_json(output.folder.recipe_path, output.recipe, output.folder.work)

    def _fitting(self, cohort: Cohort, method: Method, departures: list[str]) -> Iterator[list[FeatureSet]]:
        """Yield each choice of features that the method takes. What the cohort has instead goes into `departures`."""
        named, needs = self._options.of_encoder, method.needs
        candidates = cohort.feature_sets([named] if named else [])
        if needs is None:
            departures += [f"{item.name} holds token grids" for item in candidates if item.recipe.pooling == "tokens"]
            yield from ([features] for features in candidates if features.recipe.pooling != "tokens")
            return
        fitting: list[list[FeatureSet]] = [[] for _ in needs.encoders]
        for features in cohort.feature_sets():
            faults = []
            for name, fit in zip(needs.encoders, fitting, strict=True):
                if canonical_name(features.recipe.encoder) == name:
                    faults = list(needs.departures(name, features.recipe))
                    fit += [] if faults else [features]
                elif features.could_be(presets()[name]) and len(needs.encoders) == 1:
                    fit.append(features)
            departures.append(f"{features.name} with {' and '.join(faults)}" if faults else features.name)
        for sets in product(*fitting):
            if len({features.grid for features in sets}) == 1 and set(sets) & set(candidates):
                yield list(sets)

    def _output(self, cohort: Cohort, encoder: SlideEncoder, inputs: list[FeatureSet]) -> VectorOutput:
        options, method, last = self._options, encoder.method, inputs[-1]
        by = options.by and (cohort.table.find_title(options.by) or options.by)
        if method.needs and not last.is_ours and not (last.recipe.patches["grid"] and last.identity.get("extractor")):
            text = f"{method.name} was trained on {method.needs}. Nothing shows whether {last.name} was made so."
            self._emit(Note(text, warning=True))
        features = {own.name: digest(own.recipe.digest)[:16] for own in inputs}
        recipe: dict[str, Any] = {"method": method.name, **encoder.identity, "features": features, **last.choice}
        recipe |= {name: value for name, value in {"by": by, "max_patches": options.max_patches}.items() if value}
        if where := splitting_conditions(cohort, by):
            recipe["where"] = where
        folder = last.vectors(method.name + where_in_name(where) + (f"-by-{options.by}" if by else ""))
        stored = read_json(folder.recipe_path)
        if isinstance(stored, dict) and has_same_choice(cohort, last, stored):  # however its classes were typed
            recipe |= {key: stored[key] for key in last.choice}
        files = [file for features in inputs for file in features.whole.files().values()]
        require_one_sample(files, options.pool, "The table of vectors")
        return VectorOutput(
            folder=folder,
            grid=last.grid,
            inputs=inputs,
            method=method,
            recipe=recipe,
            published=hub.origin_of(encoder.files[0]) if encoder.files else {},
            groups=self._groups(cohort, last.slide_ids, by),
            has_own_table=has_own_table(cohort),
            is_narrowed=has_own_table(cohort) or bool(cohort.options.where),
            excluded=read_exclusions(cohort.root).keys(),
            model=lambda width: self.model(encoder, width),
        )

    def _groups(self, cohort: Cohort, slide_ids: list[str], by: str | None) -> dict[str, list[str]]:
        if by is None:
            return {slide_id: [slide_id] for slide_id in slide_ids}
        group_of = cohort.table.group_of(by)
        left_out = [LeftOut(name, cohort.table.why_blank(name, by)) for name in slide_ids if name not in group_of]
        if left_out:
            self._emit(Note(describe_left_out(left_out), warning=True))
        groups = groups_of(cohort, by, slide_ids)
        require_alike(cohort.table, groups.values(), [by, *self._options.pool], f"A vector by {by}")
        return {group_of[name]: groups[group_of[name]] for name in slide_ids if name in group_of}  # in the list's order

    def model(self, encoder: SlideEncoder, width: int) -> Summarise:
        with self._loading:
            if (key := (encoder.given, encoder.method.repo, width)) not in self._models:
                with _loading(self._emit):
                    self._models[key] = encoder.load(width, self.device)
            return self._models[key]


@contextmanager
def _loading(emit: Emit) -> Iterator[None]:
    emit(Loading(True))
    yield
    emit(Loading(False))


def _refusal(variants: list[Method], out: Path, departures: list[str]) -> RunError:
    name, has = variants[0].name, ", ".join(dict.fromkeys(departures))
    if not variants[0].needs:
        return RunError(f"{name} needs one row for each patch, but {has}.", "Extract pooled features.")
    return RunError(
        f"{name} was trained on {', or '.join(str(method.needs) for method in variants)}, but {out} has {has}.",
        f"Make the right features with: wsi-features extract --csv LIST --out NEW_FOLDER --slide-encoder {name}",
    )


def _require_same_recipe(output: VectorOutput, overwrite: bool) -> None:
    folder = output.folder
    if is_another_tools(folder.table):
        raise RunError(f"{folder.table} is not ours, and would be replaced.", "Move it away.")
    stored = read_json(folder.recipe_path)
    if isinstance(stored, dict) and stored != output.recipe and not overwrite and any(folder.root.glob("*.h5")):
        changed = [name for name in stored | output.recipe if stored.get(name) != output.recipe.get(name)]
        raise RunError(
            f"{folder.table} was made with other settings: its {' and '.join(changed)} differ.",
            f"Use those in {folder.recipe_path}, or replace all of its vectors with --overwrite.",
        )
