"""The models that --tissue and --artefacts name: which files they are, and the tissue search that runs them."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from wsi_features.base.cores import usable_cores
from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import flag, home_expanded
from wsi_features.base.options.extracting import SEGMENTERS, Patches, Runtime
from wsi_features.encoders.catalogue import weights
from wsi_features.encoders.catalogue.hub import DownloadError
from wsi_features.encoders.catalogue.names import is_user_code
from wsi_features.encoders.catalogue.user_function import UserFunction
from wsi_features.extraction.grid_choice import SWITCHED_OFF
from wsi_features.slides.tissue.search import FoundTissue, Search, Segmenter
from wsi_features.slides.tissue.tiling import Tiling
from wsi_features.store.identity import digest

_REPOSITORY = "MahmoodLab/hest-tissue-seg"
_FILES = {
    ("tissue", "hest"): "deeplabv3_seg_v4.ckpt",
    ("tissue", "grandqc"): "Tissue_Detection_MPP10.pth",
    ("artefacts", "grandqc"): "GrandQC_MPP1_state_dict.pth",
}
_MAX_THREADS = 8
_REMEMBERED_ARRAYS = 2  # microarrays whose tissue is kept for their other cores


@dataclass(frozen=True)
class NamedModel:
    """A model as the user named it. `role` is the option, tissue or artefacts, and `given` is its value."""

    role: str
    given: str
    checkpoint: Path | None = None

    def __post_init__(self) -> None:
        if not self.is_preset and not is_user_code(self.given) and not self.given.lower().endswith(".onnx"):
            known = ", ".join([str(SWITCHED_OFF[self.role]), *SEGMENTERS[self.role]])
            raise RunError(
                f"{flag(self.role)} cannot be {self.given!r}.", f"Give {known}, FILE.onnx or FILE.py:FUNCTION."
            )
        if not self.is_preset and not self.file.is_file():
            raise RunError(f"The model {self.file} does not exist.", f"Check {flag(self.role)}.")

    @property
    def is_preset(self) -> bool:
        return (self.role, self.given) in _FILES

    @property
    def file(self) -> Path:
        if is_user_code(self.given):
            return UserFunction.parse(self.given).file
        return home_expanded(self.given)

    @property
    def name(self) -> str:
        return Path(self.given).name

    @cached_property
    def weights(self) -> list[Path]:
        names = [_FILES[self.role, self.given]] if self.is_preset else []
        if self.checkpoint:
            return weights.local_files(self.checkpoint, names)
        try:
            return weights.hub_files(_REPOSITORY, names) if names else []
        except DownloadError as error:
            remedy = f"{error.advice}; or give {names[0]} with --weights {self.role}=PATH."
            raise RunError(error.cause, remedy) from error

    @cached_property
    def identity(self) -> str:
        """Return its name and a digest of its files, as a grid records them."""
        files = self.weights if self.is_preset else [self.file, *self.weights]
        return f"{self.name}:{digest(weights.sha256(files))[:12]}"


def named_models(options: Patches) -> dict[str, NamedModel]:
    """Return the models that the options name, by role."""
    checkpoints = {}
    for text in options.segmenter_weights:
        role, _, path = text.partition("=")
        checkpoints[role] = home_expanded(path)
    tissue_checkpoint = checkpoints.get("tissue")
    if options.tissue == options.artefacts and tissue_checkpoint and tissue_checkpoint.is_dir():
        checkpoints.setdefault("artefacts", tissue_checkpoint)  # one folder holds the weights of both
    models = {}
    for role in SEGMENTERS:
        name = getattr(options, role)
        if name not in (None, SWITCHED_OFF[role]):
            models[role] = NamedModel(role, name, checkpoints.get(role))
    return models


class TissueFinder:
    """A run's tissue search, which loads a model when a slide first needs it.

    It keeps the tissue of the last `remembers` slides, for their other grids.
    """

    def __init__(self, options: Patches, runtime: Runtime, remembers: int = 0) -> None:
        self.models = named_models(options)
        self.threads = min(runtime.threads or usable_cores(), _MAX_THREADS)
        self._runtime = runtime
        self._remembers = remembers
        self._recent: OrderedDict[str, FoundTissue] = OrderedDict()
        self._loaded: dict[str, Segmenter] = {}
        self._lock = threading.Lock()

    def search(self, tiling: Tiling) -> Search:
        tissue = self._segmenter("tissue", tiling.tissue)
        artefacts = self._segmenter("artefacts", tiling.artefacts)
        return Search(tiling.rules, tissue, artefacts, self.threads)

    def once(self, key: str, find: Callable[[], FoundTissue], *, is_array: bool = False) -> FoundTissue:
        """Return the tissue that was recently found under this key, or else call `find`."""
        tissue = self._recent.get(key) or find()
        capacity = max(self._remembers, _REMEMBERED_ARRAYS) if is_array else self._remembers
        with self._lock:
            self._recent[key] = tissue
            while len(self._recent) > capacity:
                self._recent.popitem(last=False)
        return tissue

    def _segmenter(self, role: str, identity: str | None) -> Segmenter | None:
        if identity is None:
            return None
        if role not in self.models:
            name = identity.rpartition(":")[0]
            raise RunError(
                f"This folder is tiled with {flag(role)} {name}, and some slides have no bag yet.",
                f"Add {flag(role)} again, with the same model.",
            )
        with self._lock:
            if role not in self._loaded:
                from wsi_features.extraction.segmenter_networks import load

                model = self.models[role]
                self._loaded[role] = load(role, model.given, model.file, model.weights, self._runtime)
            return self._loaded[role]
