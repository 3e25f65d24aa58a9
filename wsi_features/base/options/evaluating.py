"""The options of `evaluate`."""

from dataclasses import dataclass

from wsi_features.base.options.declaring import option


@dataclass(frozen=True)
class Evaluating:
    """What a table of predictions may leave unsaid."""

    positive: str | None = option(None, "of two classes, the one to look for (default: the table's)", "CLASS")
    site: tuple[str, ...] = option((), "a column to check as a site is", "COLUMN")
    covariate: tuple[str, ...] = option((), "adjust the hazard ratio or odds ratio for this column", "COLUMN")
    subgroup: tuple[str, ...] = option(
        (), "also give the result for each value of a column, or each side of a condition such as 'age>=65'", "COLUMN"
    )
    describe: tuple[str, ...] = option((), "a further column for table1.csv", "COLUMN")
    horizon: float | None = option(None, "for survival: also judge the event by then (default: the table's)", "T")
