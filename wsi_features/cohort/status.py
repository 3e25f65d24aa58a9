"""How each slide, or other input, of an output folder stands, judged by the files."""

from wsi_features.cohort.other_results import other_results
from wsi_features.cohort.stored import Cohort
from wsi_features.engine.events import Outcome, Words
from wsi_features.store.claims import is_claimed, live_claims


def status(cohort: Cohort) -> tuple[list[Outcome], Words]:
    claims = live_claims(cohort.out.claims)

    def with_claim(outcome: Outcome, unit_id: str) -> Outcome:
        is_running = outcome.state != "done" and is_claimed(unit_id, claims)
        return Outcome(outcome.id, outcome.encoder, "running") if is_running else outcome

    if others := other_results(cohort):
        found = [with_claim(results.outcome(item), unit) for results in others for item, unit in results.units.items()]
        return found, others[0].words
    slides = ((folder, slide_id) for folder in cohort.encoder_folders() for slide_id in cohort.slide_ids(folder))
    return [with_claim(cohort.standing(folder, slide_id).outcome, slide_id) for folder, slide_id in slides], Words()
