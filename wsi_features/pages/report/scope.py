"""What the report is of: which slides, which of their patches, and which columns."""

from wsi_features.features.cohort import Cohort
from wsi_features.features.feature_sets import FeatureSet, PatchSet
from wsi_features.tables.disclosure import Disclosure
from wsi_features.tables.patients import titles_of


def choice_of(patch_set: PatchSet) -> str:
    """Put --inside and --outside into words, such as "inside Tumor"."""
    choice = patch_set.choice if isinstance(patch_set, FeatureSet) else {}
    return " and ".join(f"{side} {' or '.join(names)}" for side, names in choice.items())


def scope_of(cohort: Cohort, patch_set: PatchSet, columns: Disclosure) -> list[str]:
    """Say what the page leaves out, without naming a slide, a patient or a cell that it does not hold."""
    sentences = []
    choice = choice_of(patch_set)
    if choice:
        sentences.append(f"The counts, the pictures and the means are of the patches {choice}.")
    excluded = len([slide_id for slide_id in cohort.listed_ids if slide_id in cohort.table.excluded])
    if excluded:
        sentences.append(f"{excluded:,} slide(s) are excluded, and are not shown.")
    if cohort.options.where:
        others = len(cohort.listed_ids) - len(cohort.slide_ids) - excluded
        conditions = " and ".join(_condition(cohort, text, columns) for text in cohort.options.where)
        sentences.append(f"Only slides that meet {conditions} are shown, which leaves out {others:,}.")
    if columns.withheld:
        sentences.append(f"{len(columns.withheld):,} column(s) that could identify someone are not shown or tested.")
    return sentences


def _condition(cohort: Cohort, text: str, columns: Disclosure) -> str:
    """Quote a --where condition, unless its value could identify someone."""
    title = cohort.table.title_in(text)
    if title in (*columns.withheld, "slide_id", *titles_of(cohort.table.identifiers())):
        return f"a condition on {title}"
    return text
