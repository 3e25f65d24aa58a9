"""From a method's name to its files, its identity, and a model that runs."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from wsi_features.base.errors import RunError
from wsi_features.encoders.catalogue import hub, weights
from wsi_features.encoders.catalogue.user_function import UserFunction
from wsi_features.encoders.slide import rows
from wsi_features.encoders.slide.attention import NETWORKS
from wsi_features.encoders.slide.methods import Method, require_width


@dataclass(frozen=True)
class SlideEncoder:
    """A method with its weights. `spec` is what the user typed: its name, or FILE.py:FUNCTION."""

    method: Method
    spec: str
    checkpoint: Path | None = None

    def __post_init__(self) -> None:
        if self.method.is_pooling and self.checkpoint:
            raise RunError(f"{self.method.name} has no weights.", "Leave out --weights.")

    @cached_property
    def files(self) -> list[Path]:
        """Find or fetch the files of the weights."""
        method = self.method
        if self.checkpoint:
            return weights.local_files(self.checkpoint, method.files)
        if method.is_pooling or method.kind == "own":
            return []
        if not method.repo:
            raise RunError(f"{method.name} is not on the hub. {method.note}", f"Give --weights {method.name}=PATH.")
        names = method.files or ["model.safetensors", "pytorch_model.bin"]
        return [hub.fetch(method.repo, names, revision=method.revision)]

    @cached_property
    def identity(self) -> dict[str, str]:
        """Return the digests of the weights and of a user's code, for the recipe."""
        identity = {}
        if self.files:
            identity["weights_sha256"] = weights.sha256(self.files)
        if self.method.kind == "own":
            identity["code"] = weights.sha256([self._user_function().file])
        return identity

    def load(self, width: int, device: str) -> rows.Summarise:
        """Load the model, for features of that width."""
        method = self.method
        if method.is_pooling:
            return rows.mean if method.kind == "mean" else rows.maximum
        if not method.streams:
            from wsi_features.encoders.slide.whole_bag import large_model, user_model

            if method.kind == "own":
                return user_model(self._user_function(), self.files, width, device)
            return large_model(method, self.files, width, device)
        network = weights.load(self.files, lambda state: NETWORKS[method.kind](method, state), as_arrays=True)
        require_width(method, network.width, width)
        return network

    def _user_function(self) -> UserFunction:
        function = UserFunction.parse(self.spec)
        if not function.file.is_file():
            raise RunError(f"The file {function.file} does not exist.", "Give FILE.py:FUNCTION a Python file.")
        return function
