"""`FILE.py:FUNCTION`: loading a user's function, for an encoder, a slide encoder or a tissue model."""

import importlib.util
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from wsi_features.base.errors import RunError, brief, translating
from wsi_features.base.options.declaring import home_expanded
from wsi_features.encoders.catalogue import weights


@dataclass(frozen=True)
class UserFunction:
    """A function in a user's Python file. The file is run again each time that the function is needed."""

    file: Path
    name: str

    @classmethod
    def parse(cls, text: str) -> Self:
        file, _, name = text.rpartition(":")
        return cls(home_expanded(file), name)

    def __str__(self) -> str:
        return f"{self.file}:{self.name}"

    def call(self) -> object:
        """Call the function without arguments, and return its result."""
        function = self._find()
        with translating(self._explain):
            return function()

    def load_model(self, checkpoint: list[Path], takes: str) -> Any:
        """Return a torch module with the checkpoint's weights, or a plain function.

        A function that needs arguments is itself the model, and any other is called to make the model.
        `takes` names the model's input, for the message if it is neither.
        """
        from torch import nn

        model: Any = self._find()
        parameters = inspect.signature(model).parameters.values()
        needs_arguments = any(parameter.default is parameter.empty for parameter in parameters)
        if not needs_arguments:
            with translating(self._explain):
                model = model()
        is_usable_function = callable(model) and not checkpoint
        if not isinstance(model, nn.Module) and not is_usable_function:
            raise RunError(f"{self} gives no torch.nn.Module.", f"Return one, or let it take {takes} and no weights.")
        if checkpoint:
            weights.load(checkpoint, lambda state: weights.load_strictly(model, state, self.name))
        return model

    def _find(self) -> Callable[..., object]:
        """Run the file, and return its function."""
        specification = importlib.util.spec_from_file_location(f"wsi_features_user_{self.file.stem}", self.file)
        if not self.file.is_file() or specification is None:
            raise RunError(
                f"The encoder file {self.file} does not exist.", "Give --encoder FILE.py:FUNCTION a Python file."
            )
        module = importlib.util.module_from_spec(specification)
        sys.modules[specification.name] = module
        sys.path.append(str(self.file.resolve().parent))  # so that it can import its neighbours, as a script can
        with translating(self._explain):
            # From the text: cached bytecode would hide an edit that kept the size and came within the same second.
            exec(compile(self.file.read_bytes(), self.file, "exec", dont_inherit=True), vars(module))
        function = getattr(module, self.name, None)
        if not callable(function):
            raise RunError(f"{self.file} has no function {self.name!r}.", "Check the name after the colon.")
        return function

    def _explain(self, error: Exception) -> RunError:
        return RunError(f"{self} raised {type(error).__name__}: {brief(error)}.", "Add --debug to see where.")
