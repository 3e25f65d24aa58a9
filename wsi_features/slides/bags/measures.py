"""What is known of each patch beside its place, as datasets next to `coords`."""

from typing import Any

import h5py
import numpy as np

from wsi_features.slides.grid import PatchMeasures


def write_measures(h5: Any, measures: PatchMeasures) -> None:
    h5["tissue_share"] = measures.tissue_share
    h5["sharpness"] = measures.sharpness
    if measures.class_shares:
        h5["class_shares"] = np.column_stack(list(measures.class_shares.values()))
        names = [name.encode(errors="backslashreplace") for name in measures.class_shares]
        h5["classes"] = np.array(names, h5py.string_dtype())


def read_measures(h5: Any) -> PatchMeasures | None:
    """Read a bag's measures, or return None for the bag of another tool or of an early release."""
    if "tissue_share" not in h5:
        return None
    by_class = dict(zip(h5["classes"].asstr()[:], h5["class_shares"][:].T, strict=True)) if "classes" in h5 else {}
    return PatchMeasures(h5["tissue_share"][:], h5["sharpness"][:], by_class)
