"""Which features each method is run on, and where its vectors go."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from wsi_features.cohort.stored import Cohort, grid_folders
from wsi_features.cohort.vectors.groups import groups_of
from wsi_features.cohort.vectors.unit import VectorOutput
from wsi_features.encoders.backends.devices import choose_devices
from wsi_features.encoders.catalogue import hub
from wsi_features.encoders.catalogue.names import checkpoints_of, folder_name
from wsi_features.encoders.catalogue.presets import canonical_name
from wsi_features.encoders.slide.methods import Method, variants_of
from wsi_features.encoders.slide.resolve import SlideEncoder
from wsi_features.encoders.slide.rows import Summarise
from wsi_features.engine.events import Emit, Loading, Note, warner
from wsi_features.errors import RunError
from wsi_features.options import Inputs, Vectors
from wsi_features.store.files import read_json, update_json
from wsi_features.store.folder import EncoderFolder
from wsi_features.store.identity import digest
from wsi_features.store.vector_files import is_another_tools


class VectorPlan:
    """Making one checks the methods. Only `record` writes."""

    def __init__(self, options: Vectors, device: str, trusted: bool, emit: Emit) -> None:
        self._options, self._device, self._trusted, self._emit = options, device, trusted, emit
        self._checkpoints = checkpoints_of(list(options.methods), options.method_weights)
        self._models: dict[tuple[str, str | None, int], Summarise] = {}
        self._loading = threading.Lock()
        self.variants = {given: variants_of(given) for given in options.methods}

    @cached_property
    def device(self) -> str:
        streams = all(variants[0].streams for variants in self.variants.values())
        return "cpu" if streams else choose_devices(self._device, warner(self._emit))[0]

    def encoder(self, given: str, method: Method, *, for_later: bool = False) -> SlideEncoder:
        """Checked and fetched. `for_later` says that another machine will run it."""
        encoder = SlideEncoder(method, given, self._checkpoints.get(given))
        encoder.require_runnable(self._trusted, for_later or not method.needs_gpu or self.device.startswith("cuda"))
        _ = encoder.identity
        return encoder

    def outputs(self, out: Path, inputs: Inputs, overwrite: bool) -> list[VectorOutput]:
        options = self._options
        folders = grid_folders(out, options.of_encoder)
        cohorts = {grid: Cohort(path, inputs.csv, inputs.id_column) for grid, path in folders.items()}
        for text in (text for cohort in cohorts.values() for text in cohort.warnings):
            self._emit(Note(text, warning=True))
        outputs = []
        for given, variants in self.variants.items():
            departures: list[str] = []
            found = [
                (grid, method, chosen)
                for grid, cohort in cohorts.items()
                for method in variants
                for chosen in self._fitting(cohort, method, departures)
            ]
            if not found:
                raise _refusal(variants, out, departures)
            if given in self._checkpoints and len({method.repo for _, method, _ in found}) > 1:
                raise RunError(f"{given} has other weights for each encoder of {out}.", "Choose one with --encoder.")
            outputs += [
                self._output(grid, cohorts[grid], self.encoder(given, method), chosen) for grid, method, chosen in found
            ]
        if len({output.folder.root for output in outputs}) < len(outputs):
            raise RunError("Two of the methods have the same name.", "Give each function a name of its own.")
        for output in outputs:
            _require_same_recipe(output, overwrite)
        return outputs

    def record(self, outputs: list[VectorOutput]) -> None:
        for output in outputs:
            update_json(output.folder.recipe_path, output.recipe, output.folder.work)

    def _fitting(self, cohort: Cohort, method: Method, departures: list[str]) -> Iterator[list[EncoderFolder]]:
        """Each choice of the cohort's features that the method takes. What it has instead goes into `departures`."""
        named, folders = self._options.of_encoder, cohort.encoder_folders()
        candidates = [cohort.folder(named)] if named else folders
        if not (needs := method.needs):
            departures += [
                f"{item.name} holds token grids" for item in candidates if cohort.recipe(item).pooling == "tokens"
            ]
            yield from ([folder] for folder in candidates if cohort.recipe(folder).pooling != "tokens")
            return
        fitting: list[list[EncoderFolder]] = [[] for _ in needs.encoders]
        for folder in folders:
            recipe = cohort.recipe(folder)
            for name, fit in zip(needs.encoders, fitting, strict=True):
                if canonical_name(recipe.encoder) == name and (faults := list(needs.departures(name, recipe))):
                    departures.append(f"{folder.name} with {' and '.join(faults)}")
                elif canonical_name(recipe.encoder) == name:
                    fit.append(folder)
            if not any(item.startswith(folder.name) for item in departures):
                departures.append(folder.name)
        if all(fitting):
            first = [fit[0] for fit in fitting[:-1]]
            yield from ([*first, last] for last in fitting[-1] if {last, *first} & set(candidates))

    def _output(self, grid: str, cohort: Cohort, encoder: SlideEncoder, inputs: list[EncoderFolder]) -> VectorOutput:
        options, method = self._options, encoder.method
        by = options.by and cohort.title(options.by)
        groups = groups_of(cohort, inputs[-1], by)
        if blank := groups.pop("", []):
            self._emit(
                Note(f"{len(blank):,} slide(s) have no {by}, and are left out, such as {blank[0]}.", warning=True)
            )
        features = {folder.name: digest(cohort.recipe(folder).digest)[:16] for folder in inputs}
        recipe: dict[str, Any] = {"method": method.name, **encoder.identity, "features": features}
        recipe |= {name: value for name, value in {"by": by, "max_patches": options.max_patches}.items() if value}
        return VectorOutput(
            folder=inputs[-1].vectors(folder_name(method.name + (f"-by-{options.by}" if by else ""))),
            grid=grid,
            cohort=cohort,
            inputs=inputs,
            method=method,
            recipe=recipe,
            published=hub.origin_of(encoder.files[0]) if encoder.files else {},
            groups=groups,
            model=lambda width: self.model(encoder, width),
        )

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
