"""From a method's name to its files, its identity, and a model that runs."""

import re
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

from wsi_features.encoders.catalogue import hub, weights
from wsi_features.encoders.slide import rows
from wsi_features.encoders.slide.attention import NETWORKS
from wsi_features.encoders.slide.methods import Method
from wsi_features.errors import RunError, parsing
from wsi_features.options.declaring import home_expanded


@dataclass(frozen=True)
class SlideEncoder:
    method: Method
    given: str
    checkpoint: Path | None = None

    def require_runnable(self, trusted: bool, has_gpu: bool) -> None:
        """Before anything is fetched. What a local repository imports is looked at when it is identified."""
        method = self.method
        if method.is_pooling and self.checkpoint:
            raise RunError(f"{method.name} has no weights.", "Leave out --weights.")
        self.require_trust(trusted)
        listed = method.packages if method.kind == "gigapath" or not self.checkpoint else []
        _require(method, [name for name in listed if not find_spec(name)], method.needs_gpu and not has_gpu)

    def require_trust(self, trusted: bool) -> None:
        if (method := self.method).runs_authors_code and not trusted:
            raise RunError(
                f"{method.name} runs its authors' Python code ({method.repo}, revision {method.revision}).",
                "Read it, and add --trust-remote-code to run it.",
            )

    @cached_property
    def files(self) -> list[Path]:
        method = self.method
        if self.checkpoint:
            return weights.local_files(self.checkpoint, method.files)
        if method.is_pooling or method.kind == "own":
            return []
        if not method.repo:
            raise RunError(f"{method.name} is not on the hub. {method.note}", f"Give --weights {method.name}=PATH.")
        if self._is_repository:
            return weights.local_files(hub.fetch_repository(method.repo, method.revision))
        return [
            hub.fetch(method.repo, method.files or ["model.safetensors", "pytorch_model.bin"], revision=method.revision)
        ]

    @cached_property
    def identity(self) -> dict[str, str]:
        identity = {"weights_sha256": weights.sha256(self.files)} if self.files else {}
        if self.method.kind == "own":
            identity["code"] = weights.sha256([self._own_file()])
        elif self._is_repository:
            identity["code"] = weights.sha256(self._code())
        return identity

    def load(self, width: int, device: str) -> rows.Summarise:
        """For features of that width."""
        method = self.method
        if method.is_pooling:
            return rows.mean if method.kind == "mean" else rows.maximum
        if not method.streams:
            from wsi_features.encoders.slide.whole_bag import authors_model, own_model

            if method.kind == "own":
                return own_model(self._own_file(), method.name, self.files, width, device)
            return authors_model(method, self.files, device)
        network = weights.load(self.files, lambda state: NETWORKS[method.kind](method, state), as_arrays=True)
        if network.width != width:
            raise RunError(
                f"This {method.name} takes {network.width:,} values a patch, and the features have {width:,}.",
                "Check --weights and --encoder.",
            )
        return network

    @property
    def _is_repository(self) -> bool:
        return self.method.kind in ("titan", "prism")

    def _own_file(self) -> Path:
        if not (path := home_expanded(self.given.rpartition(":")[0])).is_file():
            raise RunError(f"The file {path} does not exist.", "Give FILE.py:FUNCTION a Python file.")
        return path

    def _code(self) -> list[Path]:
        from transformers.dynamic_module_utils import get_imports

        folder, remedy = self.files[0].parent, f"Give --weights a copy of the whole repository {self.method.repo}."
        code = sorted(folder.glob("*.py"))
        if not code or not (folder / "config.json").exists():
            raise RunError(f"{folder} lacks the code or the config.json of {self.method.name}.", remedy)
        with parsing(RunError, f"Cannot read the code in {folder}", remedy):
            imported = {re.split(r"\W", name)[0] for path in code for name in get_imports(path)}
        _require(
            self.method, sorted(name for name in imported - {path.stem for path in code} if not find_spec(name)), False
        )
        return [*code, folder / "config.json"]


def _require(method: Method, packages: list[str], gpu: bool) -> None:
    lacking = [f"the package(s) {', '.join(packages)}"] * bool(packages) + ["a CUDA GPU"] * gpu
    if lacking:
        remedies = ["Install them with pip."] * bool(packages) + ["Run it on a machine with a GPU."] * gpu
        raise RunError(f"{method.name} needs {', and '.join(lacking)}.", " ".join([*remedies, method.note]).strip())
