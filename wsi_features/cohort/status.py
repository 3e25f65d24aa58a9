"""How each slide of an output folder stands, judged by the files."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from wsi_features.engine.events import Outcome
from wsi_features.errors import RunError, UnitError
from wsi_features.store.claims import is_claimed, live_claims
from wsi_features.store.feature_files import pt_matches, read_header
from wsi_features.store.files import read_json
from wsi_features.store.folder import EncoderFolder, OutputFolder

_RERUN = "Run the same command again."


def encoder_folders(out: Path) -> list[EncoderFolder]:
    kinds = {folder: folder.stored_input() for folder in OutputFolder(out).encoders()}
    folders = [folder for folder, kind in kinds.items() if kind is None]
    if kinds and not folders:
        kind = next(iter(kinds.values()))
        raise RunError(
            f"{out} holds features of {kind}, and this command is for slides.",
            f"Run the same `wsi-features {kind}` again: it checks every file, and embeds only what is missing.",
        )
    if not folders:
        raise RunError(f"{out} holds no features from wsi-features.", "Give the folder that was extract's --out.")
    return folders


def slide_ids(folder: EncoderFolder, listed: Iterable[str]) -> list[str]:
    """Those listed, and then any others that have features."""
    return list(dict.fromkeys([*listed, *sorted(path.stem for path in folder.root.glob("h5_files/*.h5"))]))


def status(out: Path) -> Iterator[Outcome]:
    folders = encoder_folders(out)
    listed = [row["slide_id"] for row in OutputFolder(out).listed()]
    claims = live_claims(OutputFolder(out).claims)
    for folder in folders:
        for slide_id in slide_ids(folder, listed):
            outcome = state_of(folder, slide_id)
            running = outcome.state != "done" and is_claimed(slide_id, claims)
            yield Outcome(slide_id, folder.name, "running") if running else outcome


def state_of(folder: EncoderFolder, slide_id: str) -> Outcome:
    if note := read_json(folder.note(slide_id)):
        return Outcome(slide_id, folder.name, note["state"], reason=note["reason"], remedy=note["remedy"])
    if fault := read_json(folder.fault(slide_id)):
        return Outcome(slide_id, folder.name, "pending", reason=fault["reason"], remedy=_RERUN)
    try:
        header = read_header(folder.h5(slide_id))
    except UnitError as error:
        return Outcome(slide_id, folder.name, "failed", reason=error.cause, remedy=error.remedy)
    if header and pt_matches(folder.pt(slide_id), header):
        return Outcome(slide_id, folder.name, "done", header.patches, header.lost)
    if header:
        reason = "Its .pt file is missing or damaged."
    elif folder.h5(slide_id).exists():
        reason = "Its .h5 file is damaged."
    else:
        reason = "Part of it is saved." if any(folder.unfinished(slide_id).glob("*.part")) else ""
    return Outcome(slide_id, folder.name, "pending", reason=reason, remedy=_RERUN if reason else "")
