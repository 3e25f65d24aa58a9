"""How each slide of an output folder stands, judged by the files."""

from collections.abc import Iterator

from wsi_features.cohort.stored import Cohort
from wsi_features.engine.events import Outcome
from wsi_features.store.claims import is_claimed, live_claims


def status(cohort: Cohort) -> Iterator[Outcome]:
    folders, claims = cohort.encoder_folders(), live_claims(cohort.out.claims)
    for folder in folders:
        for slide_id in cohort.slide_ids(folder):
            outcome = cohort.standing(folder, slide_id).outcome
            running = outcome.state != "done" and is_claimed(slide_id, claims)
            yield Outcome(slide_id, folder.name, "running") if running else outcome
