"""A folder that is only tiled, as `status` and `verify` see it."""

from wsi_features.base.errors import UnitError
from wsi_features.base.options.extracting import Patches, Runtime
from wsi_features.engine.events import Outcome
from wsi_features.engine.notes import read_note
from wsi_features.engine.task import outcome_of
from wsi_features.extraction.grid_choice import stored_tiling
from wsi_features.extraction.segmenters import TissueFinder
from wsi_features.extraction.slide_bag import NO_TISSUE, BagRules, SlideBag
from wsi_features.features.feature_sets import PatchSet
from wsi_features.store.folder import OutputFolder

RERUN = "Run the same command again."


class TiledSlides(PatchSet):
    """A grid that has bags, and no features yet."""

    def __init__(self, out: OutputFolder, grid: str) -> None:
        self.name = out.tiles.name
        self.grid = grid
        self.out = out
        self._folder = out.tiles
        self._rules = BagRules(out, stored_tiling(out), lambda _: None, TissueFinder(Patches(), Runtime()))

    def outcome(self, item: str) -> Outcome:
        source = SlideBag(self.entry(item), self._rules)
        inputs = source.inputs()
        note = read_note(self._folder, item)
        try:
            if inputs.own_bag and not (inputs.has_slide and inputs.can_compare_bag()):
                bag = inputs.own_bag.stored  # there is nothing to check it against
            else:
                bag = source.existing(inputs)
        except (UnitError, OSError) as error:
            return outcome_of(error, item, self.name)
        if note and note.state == "failed":
            return note
        if bag and len(bag.coords):
            return Outcome(item, self.name, "done", len(bag.coords), doubts=tuple(bag.doubt.splitlines()))
        if bag:
            return Outcome(item, self.name, "empty", reason=bag.why_empty or NO_TISSUE)
        if self.out.bag(item).exists():
            return Outcome(item, self.name, "pending", reason="Its bag is damaged or out of date.", remedy=RERUN)
        return Outcome(item, self.name, "pending")

    def read_through(self, item: str) -> None:
        bag_file = SlideBag(self.entry(item), self._rules).inputs().own_bag
        if bag_file is None or bag_file.stored is None:
            return
        made_with = bag_file.stored.made_with or {}
        if made_with.get("digest") != bag_file.stored.digest:
            raise UnitError("The coordinates in its bag do not match their checksum.")
