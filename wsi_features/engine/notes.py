"""The small files in `outcomes/` that say why a unit has no result. A message to the user is an `events.Note`."""

from dataclasses import asdict

from wsi_features.engine.events import Outcome
from wsi_features.store.files import read_json, storing, write_json
from wsi_features.store.folder import WorkFolder
from wsi_features.store.gone import exists, remove


def write_note(folder: WorkFolder, outcome: Outcome, *, by_model: bool = False) -> None:
    note = asdict(outcome)
    if by_model:
        note["by_model"] = True
    write_json(folder.note(outcome.id), note, folder.work)


def read_note(folder: WorkFolder, unit_id: str, *, by_model: bool = True) -> Outcome | None:
    """Read why a unit has no result.

    Without `by_model`, a failure in the model is passed over: it may have been that worker's alone.
    """
    path = folder.note(unit_id)
    note = read_json(path) if exists(path) else None
    if not isinstance(note, dict) or note.get("state") not in ("empty", "failed"):
        return None
    if note.get("by_model") and not by_model:
        return None
    reason = str(note.get("reason", ""))
    remedy = str(note.get("remedy", ""))
    return Outcome(unit_id, folder.name, note["state"], reason=reason, remedy=remedy)


def remove_note(folder: WorkFolder, unit_id: str) -> None:
    path = folder.note(unit_id)
    if exists(path):
        with storing(path):
            remove(path)
