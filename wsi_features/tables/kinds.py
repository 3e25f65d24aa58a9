"""What kind of slide each one is, by its TCGA barcode or by a column."""

import re
from collections import defaultdict
from collections.abc import Mapping

from wsi_features.tables.cells import is_missing, title_key, value_key

BARCODE_COLUMNS = ("barcode_site", "sample_type", "preparation")
FILE_COLUMNS = ("scanner", "colour_profile", "field_of_view")
KIND_COLUMNS = ("sample_type", "preparation", "field_of_view")
_BARCODE = re.compile(r"TCGA[-_.](\w\w)[-_.][^\W_]{4}(?:[-_.](\d\d)[A-Z]?(?:[-_.]\d\d[-_.]([A-Z]{2}))?)?", re.I)
_SAMPLE_TYPES = {"01": "primary", "02": "recurrent", "05": "new_primary", "06": "metastatic", "07": "metastatic"}
_SAMPLE_TYPES |= {str(code): "normal" for code in range(10, 15)}
_PREPARATIONS = {"DX": "FFPE", "TS": "frozen", "BS": "frozen", "MS": "frozen"}
_KIND = re.compile(
    r"(sample|specimen|tissue|slide|section)type|(slide|sample|tissue)?prep(aration)?(type|method)?|fixation"
    r"|preservation(method)?|stain(ing)?(type|name|method)?|fieldofview|fov"
)
_LIKE_SIZES = 1.25  # scanners of one magnification differ by less, and two magnifications by more


def barcode_cells(slide_id: str) -> dict[str, str]:
    """Read the site, the sample type and the preparation from a TCGA barcode. What it does not state is blank."""
    match = _BARCODE.match(slide_id.upper())
    if not match:
        return dict.fromkeys(BARCODE_COLUMNS, "")
    site, sample, section = match.groups("")
    cells = [site, _SAMPLE_TYPES.get(sample, sample), _PREPARATIONS.get(section, "")]
    return dict(zip(BARCODE_COLUMNS, cells, strict=True))


def is_kind(title: str) -> bool:
    """Whether a column says what kind a slide is of, as a stain or a sample type does."""
    last_part = title.rpartition(".")[2]  # GDC writes samples.sample_type
    return bool(_KIND.fullmatch(title_key(last_part)) or _KIND.fullmatch(title_key(title)))


def is_size(title: str) -> bool:
    return title_key(title).endswith(("fieldofview", "fov"))


def slides_by_value(cells: Mapping[str, str]) -> dict[str, list[str]]:
    """Group the slides that have a value, under its first spelling."""
    spellings: dict[str, str] = {}
    groups = defaultdict(list)
    for slide_id, cell in cells.items():
        if not is_missing(cell):
            spelling = spellings.setdefault(value_key(cell), cell)
            groups[spelling].append(slide_id)
    return dict(groups)


def slides_by_size(cells: Mapping[str, str]) -> dict[str, list[str]]:
    """Group the slides whose fields of view are alike. A group's name lists its sizes, as a condition does."""
    slides = slides_by_value(cells)
    groups: list[list[str]] = []
    for size in sorted(slides, key=float):
        if not groups or float(size) > _LIKE_SIZES * float(groups[-1][0]):
            groups.append([])
        groups[-1].append(size)
    by_name: dict[str, list[str]] = defaultdict(list)
    for sizes in groups:
        for size in sizes:
            by_name[",".join(sizes)] += slides[size]
    return dict(by_name)
