"""How close one set of features is to another."""

import numpy as np


def relative_distances(rows: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return each row's distance from its reference row, as a share of that row's length."""
    rows = _flat(rows)
    reference = _flat(reference)
    return np.linalg.norm(rows - reference, axis=1) / np.maximum(np.linalg.norm(reference, axis=1), 1e-30)


def cosines(rows: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's cosine to its reference row, both plain and after centring.

    Centring takes out the large part that all patches share.
    """
    rows = _flat(rows)
    reference = _flat(reference)
    plain = _cosine(rows, reference)
    centred = _cosine(rows - rows.mean(axis=0), reference - reference.mean(axis=0))
    return plain, centred


def _cosine(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return (first * second).sum(axis=1) / np.maximum(lengths, 1e-30)


def _flat(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(len(rows), -1).astype(np.float64)
