"""How close one set of features is to another."""

import numpy as np


def relative_distances(rows: np.ndarray, reference: np.ndarray) -> np.ndarray:
    rows, reference = _flat(rows), _flat(reference)
    return np.linalg.norm(rows - reference, axis=1) / np.maximum(np.linalg.norm(reference, axis=1), 1e-30)


def cosines(rows: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return of each row: plain, and after centring, which takes out the large part that all patches share."""

    def cosine(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (a * b).sum(axis=1) / np.maximum(np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1), 1e-30)

    rows, reference = _flat(rows), _flat(reference)
    return cosine(rows, reference), cosine(rows - rows.mean(axis=0), reference - reference.mean(axis=0))


def _flat(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(len(rows), -1).astype(np.float64)
