"""Embedding a few patches again with plain PyTorch in fp32, as the reference for stored features."""

from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from wsi_features.base.cores import usable_cores
from wsi_features.base.errors import RunError
from wsi_features.base.options.extracting import POOLINGS, Models
from wsi_features.encoders.backends.backend import Backend, Hardware
from wsi_features.encoders.backends.devices import choose_devices
from wsi_features.encoders.preprocessing import Preprocessing
from wsi_features.encoders.vision.resolve import resolve
from wsi_features.extraction.bag_pixels import BagPixels
from wsi_features.features.pictures.patches import pixel_options
from wsi_features.slides.bags.dialects import Bag
from wsi_features.slides.lists.entry import Entry
from wsi_features.store.files import read_json
from wsi_features.store.folder import EncoderFolder
from wsi_features.store.recipe import Recipe


class Recomputer:
    """Embeds some of a slide's patches again. `weights` replaces the path that the folder records."""

    def __init__(self, folder: EncoderFolder, recipe: Recipe, weights: str | None, trust_remote_code: bool) -> None:
        self._folder = folder
        self._recipe = recipe
        self._weights = weights
        self._trust_remote_code = trust_remote_code
        self._preprocessing = Preprocessing(**recipe.preprocessing)
        self._options, self._downsample = pixel_options(recipe)

    def open(self, entry: Entry, bag: Bag) -> closing[BagPixels]:
        return closing(BagPixels(entry, bag, self._options, self._downsample, [self._preprocessing]))

    def embed(self, items: BagPixels, rows: np.ndarray) -> np.ndarray:
        patches = [self._preprocessing.prepare(items.load(position)) for position in items.positions[rows]]
        return self._backend.submit(patches)()

    @cached_property
    def _backend(self) -> Backend:
        recipe = self._recipe
        origin = read_json(self._folder.origin_path)
        if origin is None:
            raise RunError(f"{self._folder.origin_path} is missing.", "Run extract again, which rewrites it.")
        weights = self._weights or origin["weights"]
        pooling = recipe.pooling if recipe.pooling in POOLINGS else None
        models = Models(
            (origin["encoder"],),
            (weights,) if weights else (),
            pooling=pooling,
            trust_remote_code=self._trust_remote_code,
        )
        (spec,) = resolve(models)
        changes = replace(recipe, model=spec.identity, probe=spec.probe).differences(recipe)
        if changes:
            raise RunError(f"This is not the model that made {self._folder.root}: {changes[0]}.", "Give --weights.")
        devices = ["cpu"]
        with suppress(RunError):  # a few patches do not need the GPU
            devices = choose_devices("auto", lambda _: None)[:1]
        hardware = Hardware(devices, usable_cores(), 32, openvino=False)
        return Backend(replace(spec, preprocessing=self._preprocessing), "fp32", hardware, lambda _: None)
