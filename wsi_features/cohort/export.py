"""A cohort rewritten for another tool, with a table to train from."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from wsi_features.cohort.features import read_features
from wsi_features.cohort.formats import FORMATS, Exported
from wsi_features.cohort.status import slide_ids, state_of
from wsi_features.cohort.stored import opened, recipe_of
from wsi_features.errors import RunError, UnitError
from wsi_features.slides.entries import Entry
from wsi_features.store.files import read_json, storing, write_json, write_text
from wsi_features.store.folder import EncoderFolder

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_PATIENT_COLUMNS = ("caseid", "patientid", "patient", "case")
_GRID_SAMPLE = 200


@dataclass(frozen=True)
class Export:
    features: Path
    exported: int
    left_out: list[tuple[str, str, str]]  # id, reason, remedy


def export(
    folder: EncoderFolder, entries: dict[str, Entry], format_name: str, to: Path, advance: Callable[[int, int], None]
) -> Export:
    if recipe_of(folder).pooling == "tokens":
        raise RunError(f"{folder.name} holds token grids, which those tools do not read.", "Export pooled features.")
    label = {"format": format_name, "encoder": folder.name, "recipe": recipe_of(folder).to_json()}
    with storing(to):
        if to.exists() and any(to.iterdir()) and read_json(to / "export.json") != label:
            raise RunError(f"{to} holds other files, which this export could overwrite.", "Give --to a new folder.")
    write_json(to / "export.json", label)
    style, ids = FORMATS[format_name], slide_ids(folder, entries)
    root = to / _trident_folder(folder, ids) if format_name == "trident" else to
    rows, left_out, taken = [], [], set(ids)
    for number, slide_id in enumerate(ids, 1):
        name = slide_id
        while name.startswith(_FORMULA_STARTS) or (name != slide_id and name in taken):
            name = f"_{name}"  # an apostrophe in the table would part it from its files
        paths = [root / file for file in style.files(name, folder.name)]
        try:
            if (outcome := state_of(folder, slide_id)).state != "done":
                raise UnitError(f"{outcome.state}: {outcome.reason}".strip(": "), outcome.remedy)
            with opened(folder, slide_id) as h5:
                attributes = dict(h5["coords"].attrs)
            style.write(Exported(name, folder.name, read_features(folder, slide_id), attributes), paths)
        except UnitError as error:
            left_out.append((slide_id, error.cause, error.remedy))
            for path in paths:  # from an earlier export
                path.unlink(missing_ok=True)
        else:
            labels = entries[slide_id].columns if slide_id in entries else {}
            keys = style.key_columns(name, _patient(labels) or name)
            rows.append(keys | {column: value for column, value in labels.items() if column not in keys})
        advance(number, len(ids))
    _write_table(to / "dataset.csv", pd.DataFrame(rows, columns=None if rows else list(style.key_columns("", ""))))
    _write_table(to / "left_out.csv", pd.DataFrame(left_out, columns=["slide_id", "reason", "remedy"]))
    return Export(root, len(rows), left_out)


def _patient(labels: dict[str, str]) -> str:
    by_key = {re.sub(r"[\W_]", "", column.lower()): value for column, value in labels.items()}
    return next((by_key[key] for key in _PATIENT_COLUMNS if by_key.get(key)), "")


def _trident_folder(folder: EncoderFolder, ids: list[str]) -> str:
    sizes, scales = [], []
    for slide_id in [slide_id for slide_id in ids[:_GRID_SAMPLE] if state_of(folder, slide_id).state == "done"]:
        with opened(folder, slide_id) as h5:
            attributes = h5["coords"].attrs
            sizes.append(attributes["patch_size"])
            scales += [attributes["mpp"]] if "mpp" in attributes else []
    grid = recipe_of(folder).patches["grid"] or {}
    mpp = grid.get("mpp") or (np.median(scales) if scales else None)
    magnification = f"{float(f'{10 / mpp:.2g}'):g}x" if mpp else "unknown"
    return f"{magnification}_{int(np.median(sizes or [0]))}px_{grid.get('overlap', 0)}px_overlap"


def _write_table(path: Path, table: pd.DataFrame) -> None:
    write_text(path, table.fillna("").map(_inert).rename(columns=_inert).to_csv(index=False))


def _inert(cell: str) -> str:
    """Text that a spreadsheet would run gets an apostrophe. A negative number stays a number."""
    is_number = re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", cell)
    return f"'{cell}" if cell.lstrip(" ").startswith(_FORMULA_STARTS) and not is_number else cell
