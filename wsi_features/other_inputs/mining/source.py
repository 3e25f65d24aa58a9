"""The queries or the documents of a retrieval dataset, each embedded to a vector that is filed by its content."""

from collections.abc import Sequence
from typing import Any

from wsi_features.base.errors import RunError
from wsi_features.base.options.extracting import Models, RetrievalSide
from wsi_features.encoders.preprocessing import Preprocessing
from wsi_features.engine.batches.items import EncoderOutput
from wsi_features.engine.events import Emit, Words
from wsi_features.extraction.pictures import USUAL_SHAPE, decode_picture, with_centre_crop
from wsi_features.other_inputs.groups import ItemGroup, Origin, groups_of
from wsi_features.other_inputs.images.source import read_image
from wsi_features.other_inputs.prompts import checked_text, shortened
from wsi_features.store.files import read_json
from wsi_features.store.folder import EncoderFolder, OutputFolder


def vector_file(key: str) -> str:
    return f"{key[:2]}/{key}.pt"


class RetrievalSource:
    """One side of a dataset. Its listing maps digests to query texts, or to the names of documents beside it."""

    shape = USUAL_SHAPE
    location = None

    def __init__(self, side: RetrievalSide, models: Models, out: OutputFolder, emit: Emit) -> None:
        self._side = side
        self._emit = emit
        self._out = out
        self._is_text = side.side == "queries"
        self.words = Words(None, "query" if self._is_text else "document")
        self._listing: dict[str, str] = read_json(side.listing)
        if self._listing is None:
            raise RunError(f"{side.listing} has gone.", "Run the command again.")
        from wsi_features.encoders.dual import side_of

        spec = side_of(models, self._is_text)
        self._preprocessor = spec.preprocessing
        self.encoders = [with_centre_crop(spec) if isinstance(self._preprocessor, Preprocessing) else spec]

    def folder(self, encoder: str) -> EncoderFolder:
        return self._out.encoder(encoder)

    def recipe(self) -> dict[str, Any]:
        return {"input": self._side.side}

    def record(self, outputs: Sequence[EncoderOutput]) -> None:
        pass

    def units(self) -> list[ItemGroup]:
        return groups_of(self, list(self._listing))

    def file(self, name: str) -> str:
        return vector_file(name)

    def load(self, name: str) -> tuple[Any, Origin]:
        if self._is_text:
            return checked_text(self._listing[name], self._preprocessor, self._emit), {}
        data, _ = read_image(self._side.listing.parent / name)
        return decode_picture(data), {}

    def is_unchanged(self, name: str, origin: Origin) -> bool:
        return True

    def label(self, name: str) -> str:
        return shortened(self._listing[name]) if self._is_text else self._listing[name]

    def content(self, name: str, row: Any) -> object:
        return row
