"""The columns `horizon` and `p_event` of a predictions table."""

from collections.abc import Sequence

import pandas as pd

from wsi_features.base.errors import RunError
from wsi_features.evaluation.scored import NEW_SITES
from wsi_features.training.baseline import BASELINE, event_chance, hazard_by, require_followed, require_survival
from wsi_features.training.trained import Trained


def horizon_to_predict(trained: Trained, asked: float | None) -> float | None:
    """Take the horizon that is asked for, or else the training's. Refuse one that the model cannot answer."""
    if asked is None:
        return trained.about.get("horizon")
    require_survival(trained.target.task)
    states = [state for model in trained.models for state in model.folds]
    if not all(BASELINE in state for state in states):
        raise RunError(
            "An earlier release saved this model, without the baseline hazard that --horizon needs.",
            f"Run its train command again, with --horizon {asked:g}.",
        )
    require_followed(asked, (state[BASELINE] for state in states))
    return asked


def with_event_chances(table: pd.DataFrame, trained: Trained, horizon: float | None) -> pd.DataFrame:
    """Give each row of a prediction its probability, so that the answers of earlier runs have the same horizon."""
    if horizon is None or table.empty:
        return table
    hazards = {}
    for model in trained.models:
        hazards[model.record["encoder"], model.record["model"]] = hazard_by(model.folds, horizon)
    chances = [
        event_chance(risk, hazards[encoder, name]) if (encoder, name) in hazards else None
        for encoder, name, risk in zip(table["encoder"], table["model"], table["prediction"], strict=True)
    ]
    return table.assign(horizon=float(horizon), p_event=pd.Series(chances, table.index, float))


def with_one_horizon(tables: Sequence[pd.DataFrame], asked: float | None) -> list[pd.DataFrame]:
    """Give the tables of `evaluate` the horizon that is asked for, or the one that they state."""
    stated = _stated_horizons(tables)
    if len(stated) > 1:
        raise RunError(f"The rows are for the horizons {stated[0]:g} and {stated[1]:g}.", "Evaluate them apart.")
    if stated and asked is not None and asked != stated[0]:
        raise RunError(
            f"The table is for the horizon {stated[0]:g}, and not for {asked:g}.",
            f"Leave out --horizon. Or run train or predict again with --horizon {asked:g}, which keeps the models.",
        )
    horizon = stated[0] if stated else asked
    probability_columns = []
    for table in tables:
        probability_columns += [table[title] for title in ("p_event", f"{NEW_SITES}p_event") if title in table]
    if horizon is None:
        if probability_columns:
            raise RunError("There is a column p_event, but nothing says by which time.", "Give it with --horizon.")
        return list(tables)
    for column in probability_columns:
        _require_probabilities(column)
    for table in tables:
        if "p_event" in table:
            _require_all_or_none(table)
    return [table.assign(horizon=float(horizon)) for table in tables]


def _stated_horizons(tables: Sequence[pd.DataFrame]) -> list[float]:
    horizons: set[float] = set()
    for table in tables:
        if "horizon" in table:
            horizons.update(table["horizon"].dropna())
    return sorted(horizons)


def _require_probabilities(column: pd.Series) -> None:
    is_bad = (column < 0) | (column > 1)
    if is_bad.any():
        line = column.index[is_bad][0]
        raise RunError(
            f"On line {line}, {column.name} ({column[line]:g}) is no probability.",
            "Give probabilities from 0 to 1, and not percentages.",
        )


def _require_all_or_none(table: pd.DataFrame) -> None:
    """Refuse a model that has p_event in only some of its rows."""
    is_blank = table["p_event"].isna()
    model_has_none = is_blank.groupby([table["encoder"], table["model"]]).transform("all")
    is_gap = is_blank & ~model_has_none
    if is_gap.any():
        raise RunError(f"On line {table.index[is_gap][0]}, p_event is blank.", "Fill it in, or remove the row.")
