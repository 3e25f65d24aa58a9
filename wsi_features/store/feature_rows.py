"""Reading the rows of a finished `.h5` at the speed of its storage."""

from collections.abc import Iterator
from pathlib import Path
from typing import cast

import imagecodecs
import numpy as np

from wsi_features import liveness
from wsi_features.errors import UnitError
from wsi_features.store.feature_files import Header

REPAIR = "Run verify, and then extract again."
_BLOCK_BYTES = 1 << 20  # small enough to stay in the processor's cache from reading to use


def row_blocks(path: Path, header: Header) -> Iterator[np.ndarray]:
    """As float32, each valid until the next is drawn. After the last, a wrong checksum raises UnitError.

    It reads past HDF5, which lets only one thread in at a time.
    """
    assert header.recipe
    rows = max(1, _BLOCK_BYTES * header.patches // header.nbytes)
    buffer, checksum = np.empty((rows, header.width), header.recipe.stored_dtype), 0
    with path.open("rb") as file:
        file.seek(header.offset or 0)
        for start in range(0, header.patches, rows):
            block = buffer[: header.patches - start]
            if header.offset is None or file.readinto(block.data) != block.nbytes:
                raise UnitError(f"{path} is not laid out as it was written.", REPAIR)
            checksum = imagecodecs.deflate_crc32(cast(bytes, block.data.cast("B")), checksum)  # quicker than zlib
            liveness.working.set()
            yield block.astype(np.float32, copy=False)
    if checksum != header.crc32:
        raise UnitError(f"{path} is damaged: its values do not match their checksum.", REPAIR)
