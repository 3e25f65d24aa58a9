"""The base of sinks whose result is one file, written once all rows are there."""

from collections.abc import Sequence

from wsi_features.base.errors import UnitError
from wsi_features.engine.batches.items import EncoderOutput
from wsi_features.store.identity import InputWatch, digest
from wsi_features.store.parts import Parts


class Gathering(Parts):
    """A sink that gathers rows in parts. `identity` is all that decides the unit's items and their order."""

    def __init__(self, output: EncoderOutput, unit_id: str, identity: object, count: int, watch: InputWatch) -> None:
        key = digest([output.recipe.to_json(), identity])[:16]
        super().__init__(output.folder.unfinished(unit_id), key)
        self.output = output
        self.needed: Sequence[int] = range(self.covered, count)
        self._unit_id = unit_id
        self._watch = watch

    def seal(self) -> None:
        self.output.confirm()
        self.require_unchanged()
        super().seal()

    def require_unchanged(self) -> None:
        # Rows of an input that has changed under us are never saved.
        try:
            self._watch.require_unchanged()
        except UnitError as error:
            raise self.give_up(error.cause, error.remedy) from None

    def give_up(self, cause: str, remedy: str) -> UnitError:
        """Drop the unit's saved parts, so that the next run reads every item again, and return the error to raise."""
        self.output.confirm()
        self.output.folder.clear_unfinished(self._unit_id)
        return UnitError(cause, remedy)
