"""Progress for Python programs: a bar in a notebook or on a terminal, and otherwise only the log."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from wsi_features.errors import printable

_log = logging.getLogger("wsi_features")


class QuietProgress(AbstractContextManager["QuietProgress"]):
    def __init__(self) -> None:
        from rich.console import Console

        self._is_shown = (screen := Console(stderr=True)).is_jupyter or screen.is_interactive
        self._bar: Any = None

    def say(self, text: str) -> None:
        _log.info("%s", printable(text))

    def task(self, title: str, total: int) -> Callable[[], None]:
        """Gives a function to call after each of its steps."""
        from tqdm import tqdm  # rich's bars would need a notebook's widgets

        self.__exit__()
        self._bar = tqdm(desc=printable(title), total=total, miniters=0, disable=not self._is_shown)
        return self.advance

    def advance(self) -> None:
        self._bar.update()

    def remark(self, text: str) -> None:
        self._bar.set_postfix_str(printable(text), refresh=False)
        self._bar.update(0)

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
