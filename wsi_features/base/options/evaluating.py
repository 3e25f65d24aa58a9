"""The options of `evaluate`."""

from dataclasses import dataclass

from wsi_features.base.options.declaring import option

# `train` has these options too.
SITE_HELP = "a column to check as a site is"
SUBGROUP_HELP = "also give the result for each value of a column, or each side of a condition such as 'age>=65'"
DESCRIBE_HELP = "a further column for table1.csv"


@dataclass(frozen=True)
class Evaluating:
    """What a table of predictions may leave unsaid."""

    positive: str | None = option(None, "of two classes, the one to look for (default: the table's)", "CLASS")
    site: tuple[str, ...] = option((), SITE_HELP, "COLUMN")
    covariate: tuple[str, ...] = option((), "adjust the hazard ratio or odds ratio for this column", "COLUMN")
    subgroup: tuple[str, ...] = option((), SUBGROUP_HELP, "COLUMN")
    describe: tuple[str, ...] = option((), DESCRIBE_HELP, "COLUMN")
    horizon: float | None = option(None, "for survival: also judge the event by then (default: the table's)", "T")
