"""Filling a transformers model, for images or for text, from a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from torch import Tensor


def load_state(model_class: Any, config: Any, state: dict[str, Tensor]) -> tuple[Any, dict[str, Any]]:
    """Return the model in fp32, and transformers' report of what did not fit, which the caller must judge."""
    with quietly():
        return model_class.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype="float32",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' warnings and progress bars, since we report a misfit and draw progress ourselves."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
