"""The base of sinks whose result is one file, written once all rows are there."""

from collections.abc import Sequence

from wsi_features.engine.units import Target
from wsi_features.store.files import digest
from wsi_features.store.parts import Parts


class Gathering(Parts):
    """`identity` is all that decides the unit's items and their order."""

    def __init__(self, target: Target, unit_id: str, identity: object, count: int) -> None:
        super().__init__(target.folder.unfinished(unit_id), digest([target.recipe.to_json(), identity])[:16])
        self.target = target
        self.needed: Sequence[int] = range(self.covered, count)
