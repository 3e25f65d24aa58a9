"""The preflight: what a run would meet, found without loading a model or writing a file."""

import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from wsi_features.base.cores import usable_cores
from wsi_features.base.errors import ItemError
from wsi_features.base.options.extracting import Models, Slides
from wsi_features.encoders.catalogue.names import folder_name
from wsi_features.encoders.catalogue.presets import Preset, canonical_name, preset_of
from wsi_features.encoders.vision.resolve import own_grids
from wsi_features.engine.events import Emit, Event, Note, Step
from wsi_features.engine.task import outcome_of
from wsi_features.extraction.bag_files import NativeBag
from wsi_features.extraction.grid_plan import GridPlan
from wsi_features.extraction.precut_tiles import given_bag
from wsi_features.extraction.scales import MIXED_FIELD_OF_VIEW
from wsi_features.extraction.selection import SlideSelection
from wsi_features.slides.doubts import doubts_about, scale_doubt
from wsi_features.slides.grid import PatchGrid
from wsi_features.slides.lists.entry import Entry
from wsi_features.slides.readers import open_slide
from wsi_features.slides.readers.base import Slide
from wsi_features.slides.readers.resolution import resolution_of
from wsi_features.slides.tissue.annotations import NO_ANNOTATIONS, read_annotations
from wsi_features.slides.tissue.masks import read_mask
from wsi_features.slides.tissue.microarrays import within_core
from wsi_features.slides.tissue.overview import read_overview, require_overview
from wsi_features.slides.tissue.search import Search, require_brightfield
from wsi_features.slides.tissue.tiling import Tiling, grid_of, plan_scale
from wsi_features.store.folder import OutputFolder
from wsi_features.store.samples import largest_sample, sample_to_embed
from wsi_features.tables.patients import patient_warnings

_SEGMENTED_SLIDES = 40
_SEGMENTED_PIXELS = 400_000_000
_USUAL_TISSUE_SHARE = 0.3
_USUAL_DIMENSIONS = 1024
_POOLED_WIDTHS = {"cls+mean": 2, "tokens": 256}
_CHUNK = 256
COORDS_BYTES = 16  # a patch's x and y


@dataclass(slots=True)
class Finding:
    """What the preflight has found of one slide."""

    slide_id: str
    ok: bool = True
    path: str | None = None
    bag: str | None = None
    dialect: str | None = None
    scanner: str | None = None
    width: int | None = None
    height: int | None = None
    mpp: float | None = None
    mpp_source: str | None = None
    field_of_view_um: float | None = None
    patches: int | None = None
    estimated: bool = False
    reason: str = ""
    remedy: str = ""
    warnings: list[str] = field(default_factory=list)
    places: int = 0  # of the whole grid, tissue or not


@dataclass(frozen=True)
class Preflight:
    """What the preflight has found of one grid."""

    slides: list[Finding]
    warnings: list[str]
    tiling: Tiling | None
    patches: int
    disk_bytes: int
    free_bytes: int
    encoders: tuple[str, ...]
    sample: int | None = None  # if set, `patches` and `disk_bytes` are those of the samples


def check(options: Slides, models: Models, emit: Emit = lambda _: None) -> dict[str, Preflight]:
    """Examine each grid. The results are by its name, which is empty without --grid."""
    events: list[Event] = []
    plan = GridPlan(options, models.encoders, events.append)
    return {
        grid: _check(selection, replace(models, encoders=selection.encoders), events, emit)
        for grid, selection in plan.selections.items()
    }


def _check(selection: SlideSelection, models: Models, events: list[Event], emit: Emit) -> Preflight:
    options = selection.options
    presets = {spec: preset_of(spec) for spec in models.encoders}
    if selection.needs_tiling:
        selection.choose_tiling(own_grids(models.encoders), fetch=False)
    tiling = selection.tiling
    entries = selection.entries
    findings = []
    stride = math.ceil(len(entries) / _SEGMENTED_SLIDES)

    def examine(index: int) -> Finding:
        return _examine(entries[index], selection.out, tiling or Tiling(), index % stride == 0)

    with ThreadPoolExecutor(options.runtime.threads or usable_cores()) as pool:
        for start in range(0, len(entries), _CHUNK):
            indices = range(start, min(start + _CHUNK, len(entries)))
            for finding in pool.map(examine, indices):
                findings.append(finding)
                emit(Step("Checking", len(findings), len(entries)))
    _estimate_patches(findings)
    sample = _sample(selection, models)
    counts = [finding.patches or 0 for finding in findings]
    patches = sum(min(count, sample or count) for count in counts)
    value_bytes = np.dtype(models.store_dtype).itemsize
    copies = 1 if options.no_pt else 2  # the .h5, and the .pt
    widths = [_width(preset, models.pooling) for preset in presets.values()]
    disk_bytes = patches * sum(copies * value_bytes * width + COORDS_BYTES for width in widths)
    free_bytes = _free_bytes(options.out)
    warnings = [*dict.fromkeys(event.text for event in events if isinstance(event, Note)), *_mixture(findings)]
    table = selection.table  # changed here in memory only
    changes = table.update(options.inputs.origin, [entry.as_row() for entry in entries], partial=True)
    warnings += [*changes.corrections, *table.warnings()]
    warnings += patient_warnings({entry.id: table.rows[entry.id].columns for entry in entries})
    if disk_bytes > free_bytes:
        warnings.append(f"The features need about {disk_bytes / 1e9:,.1f} GB, and {free_bytes / 1e9:,.1f} GB are free.")
    return Preflight(findings, warnings, tiling, patches, disk_bytes, free_bytes, models.encoders, sample)


def _sample(selection: SlideSelection, models: Models) -> int | None:
    """Return the largest sample that one of the encoders would get."""
    out = selection.out
    whole_folder = OutputFolder(out.claims.parents[1])  # with its other grids
    folders = [out.encoder(folder_name(canonical_name(name.rpartition(":")[2]))) for name in models.encoders]
    samples = [sample_to_embed(selection.options.patches.sample, folder, whole_folder) for folder in folders]
    return largest_sample(samples)


def _width(preset: Preset | None, pooling: str | None) -> int:
    """Count the values that a patch gets: exactly for a preset's default pooling, and otherwise roughly."""
    if preset is None:
        return _USUAL_DIMENSIONS * _POOLED_WIDTHS.get(pooling or "", 1)
    return preset.dimensions * _POOLED_WIDTHS.get(pooling or preset.pooling, 1) // _POOLED_WIDTHS.get(preset.pooling, 1)


def _examine(entry: Entry, out: OutputFolder, tiling: Tiling, segment: bool) -> Finding:
    path = str(entry.slide) if entry.slide else None
    bag = str(entry.bag) if entry.bag else None
    finding = Finding(entry.id, path=path, bag=bag)
    try:
        _fill(finding, entry, out, tiling, segment)
    except Exception as error:  # noqa: BLE001  one slide never stops the rest
        outcome = outcome_of(error, entry.id, "")
        finding.ok = False
        finding.reason = outcome.reason
        finding.remedy = outcome.remedy
        finding.patches = None
    if finding.patches == 0:
        finding.warnings.append("It has no patches, and will be empty.")
    return finding


def _fill(finding: Finding, entry: Entry, out: OutputFolder, tiling: Tiling, segment: bool) -> None:
    """Fill in the finding step by step, so that it keeps what was learned before an error."""
    entry.require_valid()
    bag = given_bag(entry) if entry.bag else None
    if bag:
        finding.dialect = bag.dialect
        finding.patches = len(bag.coords)
        if entry.tiles and entry.mpp and len(bag.coords):
            finding.mpp = entry.mpp
            finding.field_of_view_um = round(entry.mpp * bag.size, 2)
        if entry.tiles and not bag.has_coords and len(bag.coords):
            finding.warnings.append("Its tiles' names give no sure positions, so it gets no maps.")
        if bag.pixels or not len(bag.coords):
            return
    with open_slide(entry.required_slide(), scene=bag.scene(entry.scene) if bag else entry.scene) as slide:
        info = slide.info
        resolution = resolution_of(info, entry.mpp)
        finding.scanner = info.device
        finding.width, finding.height, _ = info.levels[0]
        finding.mpp = resolution.mpp
        finding.mpp_source = resolution.source or None
        grid = None
        if bag:
            grid = bag.grid(info.levels)
            footprint = grid.footprint
            if resolution.problem and not resolution.source:
                finding.warnings.append(f"{resolution.problem} Its field of view is unknown.")
        else:
            scale_doubt(entry, info)
            mpp = resolution.required()
            scale, step = plan_scale(info, mpp, tiling)
            footprint = scale.footprint
            finding.places = math.ceil(finding.width / step) * math.ceil(finding.height / step)
            require_overview(slide)
            if scale.read_size < 0.8 * tiling.patch_size:
                finding.warnings.append(f"At {mpp:.3g} µm/px it is coarser than the grid, and will be enlarged.")
            grid = _examine_tissue(finding, entry, slide, mpp, out, tiling, segment)
        finding.warnings += doubts_about(entry, slide, grid)
        if resolution.mpp is not None:
            finding.field_of_view_um = round(resolution.mpp * footprint, 2)
        else:
            finding.field_of_view_um = None


def _examine_tissue(
    finding: Finding, entry: Entry, slide: Slide, mpp: float, out: OutputFolder, tiling: Tiling, segment: bool
) -> PatchGrid | None:
    """Read the slide's mask and annotations. With `segment`, also tile it if that is quick, and return the grid."""
    info = slide.info
    warn = finding.warnings.append
    bag_file = NativeBag(out, entry, tiling)
    finding.warnings += bag_file.array_doubts()
    mask = read_mask(bag_file.mask, info, warn) if bag_file.mask and not bag_file.array else None
    drawn = read_annotations(entry.annotations, info, warn, entry.core) if entry.annotations else None
    coarsest = info.levels[-1]
    if not segment or coarsest.width * coarsest.height > _SEGMENTED_PIXELS:
        if not mask and not _shows_glass(slide):
            require_brightfield(read_overview(slide, coarsest.downsample))
        return None
    tissue = Search(tiling.rules).run(slide, mpp, mask)
    if bag_file.array and entry.core:
        tissue = within_core(tissue, bag_file.array, entry.core, info, warn)
    grid = grid_of(slide, mpp, tiling, tissue, drawn or NO_ANNOTATIONS)
    finding.patches = len(grid.coords)
    finding.estimated = not mask and bool(tiling.tissue or tiling.artefacts)  # no model is loaded here
    if tissue.doubt and not tiling.tissue:
        warn(tissue.doubt)
    return grid


def _shows_glass(slide: Slide) -> bool:
    # A few small looks settle nearly every slide without reading a whole level.
    level = len(slide.info.levels) - 1
    width, height, _ = slide.info.levels[level]
    for place in (0.5, 0.1, 0.9, 0.3, 0.7):
        with suppress(ItemError):
            sample = slide.read_block(level, int(width * place), int(height * place), 16, 16)
            if np.median(sample[..., :3].min(axis=2)) > 100:
                return True
    return False


def _estimate_patches(findings: list[Finding]) -> None:
    """Give the slides whose tissue was not searched the same share of tissue as the others have."""
    tiled = [finding for finding in findings if finding.ok and finding.places]
    counted = [finding for finding in tiled if finding.patches is not None]
    share = _USUAL_TISSUE_SHARE
    if counted:
        share = sum(finding.patches or 0 for finding in counted) / sum(finding.places for finding in counted)
    for finding in tiled:
        if finding.patches is None:
            finding.patches = round(share * finding.places)
            finding.estimated = True


def _mixture(findings: list[Finding]) -> list[str]:
    fields = [(finding.field_of_view_um, finding.slide_id) for finding in findings if finding.field_of_view_um]
    if not fields:
        return []
    smallest, smallest_id = min(fields)
    largest, largest_id = max(fields)
    if largest <= MIXED_FIELD_OF_VIEW * smallest:
        return []
    return [
        f"Mixed resolutions: a patch spans from {smallest:.0f} µm ({smallest_id}) to {largest:.0f} µm ({largest_id}). "
        "Leave out the bags to tile all slides at one --mpp."
    ]


def _free_bytes(out: Path) -> int:
    folder = out.absolute()
    while not folder.exists() and folder != folder.parent:  # the run has yet to make it
        folder = folder.parent
    return shutil.disk_usage(folder).free
