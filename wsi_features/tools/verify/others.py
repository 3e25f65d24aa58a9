"""Verifying images, prompts, shards, bags without features, and the features of other tools."""

from collections.abc import Iterator
from contextlib import suppress

from wsi_features.base.errors import RunError, UnitError
from wsi_features.engine.task import outcome_of
from wsi_features.features.feature_sets import StoredOutput
from wsi_features.features.tiled_slides import RERUN
from wsi_features.store.verdict import Verdict


def verify_results(results: StoredOutput) -> Iterator[Verdict]:
    for item in results.units:
        verdict = Verdict(item, results.name)
        outcome = results.outcome(item)
        if outcome.state == "done":
            try:
                results.read_through(item)
            except (UnitError, OSError) as error:
                failure = outcome_of(error, item, results.name)
                verdict.fault = failure.reason
                verdict.remedy = failure.remedy or RERUN
                with suppress(RunError):  # a read-only folder can still be verified
                    results.mark(item, verdict.fault)
        elif outcome.state != "empty":
            verdict.fault = outcome.reason or "It has no result yet."
            verdict.remedy = outcome.remedy or RERUN
        yield verdict
