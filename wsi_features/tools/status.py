"""The status of each slide, or other input, of a folder, judged by the files."""

from dataclasses import replace

from wsi_features.engine.events import Outcome
from wsi_features.features.feature_sets import StoredOutput
from wsi_features.store.claims import is_claimed, live_claims


def status(results: StoredOutput) -> dict[str, Outcome]:
    """Return the outcomes by id. What is unfinished and claimed by a live worker is running."""
    claims = live_claims(results.out.claims)
    outcomes = results.outcomes()
    for item, unit in results.units.items():
        if outcomes[item].state != "done" and is_claimed(unit, claims):
            outcomes[item] = Outcome(item, results.name, "running")
        if results.grid:
            outcomes[item] = replace(outcomes[item], grid=results.grid)
    return outcomes
