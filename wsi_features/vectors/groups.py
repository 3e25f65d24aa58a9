"""Which slides make up each vector of `aggregate --by`, when the cohort is narrowed."""

from collections.abc import Iterable, Sequence

from wsi_features.encoders.catalogue.names import folder_name
from wsi_features.features.cohort import Cohort
from wsi_features.store.exclusions import read_exclusions
from wsi_features.store.identity import digest

_LONGEST_NAME = 40


def has_user_table(cohort: Cohort) -> bool:
    """Whether the options may group the slides otherwise than the folder's table does."""
    options = cohort.options
    return bool(options.csv or options.clinical or options.patient_column or options.patient_pattern)


def groups_of(cohort: Cohort, by: str, slide_ids: Iterable[str], where: Sequence[str] = ()) -> dict[str, list[str]]:
    """Group those slides that have a value of `by`, are not excluded, and meet the conditions."""
    group_of = cohort.table.group_of(by)
    excluded = read_exclusions(cohort.root)
    slides = sorted(name for name in slide_ids if name in group_of and name not in excluded)
    for condition in where:
        holds = cohort.table.holds(condition, slides)
        slides = [name for name in slides if holds[name]]
    groups: dict[str, list[str]] = {}
    for name in slides:
        groups.setdefault(group_of[name], []).append(name)
    return groups


def splitting_conditions(cohort: Cohort, by: str | None) -> list[str]:
    """Return --where if it takes only some of a group's slides. Such vectors are kept apart from the whole groups'."""
    if not by or not cohort.options.where:
        return []
    whole = groups_of(cohort, by, cohort.listed_ids)
    chosen = groups_of(cohort, by, cohort.slide_ids)
    is_split = any(slides != whole[name] for name, slides in chosen.items())
    return sorted(cohort.options.where) if is_split else []


def where_in_name(conditions: Sequence[str]) -> str:
    """Make the part of a table's name that tells its conditions. The digest tells `>` from `<`."""
    if not conditions:
        return ""
    readable = folder_name("-".join(conditions)).lower()[:_LONGEST_NAME]
    short_digest = digest(list(conditions))[:6]
    return f"-where-{readable}-{short_digest}"
