"""Stain normalisation: one mapping of colours for a whole slide, fitted to a sample of its pixels."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from wsi_features.base.errors import UnitError

# Macenko's method, with the constants of its reference implementation.
_LIGHT = 240
_TRANSPARENT = 0.15  # a lower optical density counts as unstained
_TAIL = 1  # the percentile of the angles that counts as a pure stain
_STAINS = np.array([[0.5626, 0.2159], [0.7201, 0.8012], [0.4062, 0.5581]])
_STRONGEST = np.array([1.9705, 1.0308])
_DENSITY = -np.log((np.arange(256, dtype=np.float32) + 1) / _LIGHT)
# Reinhard's has no standard target. These are the mean and the deviation in CIELAB of OpenSlide's CMU-1 skin sample.
LAB_TARGET = np.array([[66.9, 17.6, -7.4], [27.8, 16.9, 9.9]])
_LEVELS = np.linspace(0, 1, 256, dtype=np.float32)
_LINEAR = np.where(_LEVELS > 0.04045, ((_LEVELS + 0.055) / 1.055) ** 2.4, _LEVELS / 12.92)
_TO_XYZ = np.array([[0.433953, 0.376219, 0.189828], [0.212671, 0.71516, 0.072169], [0.017758, 0.109477, 0.872765]])
_TO_LAB = np.array([[0, 116, 0, -16], [500, -500, 0, 0], [0, 200, -200, 0]], float)
_LEAST_PIXELS = 100
_DECIMALS = 4  # so that machines which round differently agree on the fit


@dataclass(frozen=True, eq=False)
class Stain:
    """A mapping from one slide's colours to the reference's.

    `fit` is a 3 × 4 affine map: of optical densities for Macenko, and of CIELAB for Reinhard.
    """

    method: str
    fit: np.ndarray

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """Normalise a patch or a strip."""
        flat = np.ascontiguousarray(pixels).reshape(len(pixels), -1, 3)
        if self.method == "macenko":
            exponents = np.minimum(cv2.transform(cv2.LUT(flat, _DENSITY), -self.fit), 1)
            result = cv2.convertScaleAbs(cv2.exp(exponents), alpha=_LIGHT)
        else:
            lab = cv2.transform(_lab(flat), self.fit)
            result = cv2.convertScaleAbs(cv2.cvtColor(lab, cv2.COLOR_Lab2RGB), alpha=255)
        return result.reshape(pixels.shape)


def fit_stain(method: str, pixels: np.ndarray) -> Stain:
    """Fit a normalisation to (N, 3) pixels. Pure black is unscanned, and is left out."""
    pixels = pixels[pixels.any(axis=1)]
    with np.errstate(all="ignore"):
        fit = _FITS[method](pixels) if len(pixels) >= _LEAST_PIXELS else None
    if fit is None or not np.isfinite(fit).all():
        raise UnitError(
            f"--stain {method} cannot be fitted: its patches show too little of two stains.",
            "Look at its overlay, and leave it out of the list if it is not H&E.",
        )
    return Stain(method, fit.round(_DECIMALS) + 0.0)  # adding 0.0 turns -0.0 into 0.0


def _macenko(pixels: np.ndarray) -> np.ndarray | None:
    density = _DENSITY[pixels].astype(np.float64)
    stained = density[density.min(axis=1) >= _TRANSPARENT]
    if len(stained) < _LEAST_PIXELS:
        return None
    plane = np.linalg.eigh(np.cov(stained.T))[1][:, [2, 1]]
    plane *= np.sign(stained.mean(axis=0) @ plane[:, 0])  # so that the angles lie around 0, and do not wrap
    along, across = (stained @ plane).T
    angles = np.percentile(np.arctan2(across, along), [_TAIL, 100 - _TAIL])
    stains = plane @ np.array([np.cos(angles), np.sin(angles)])
    stains = stains[:, np.argsort(-stains[0])]  # haematoxylin takes more red than eosin does
    unmixing = np.linalg.pinv(stains)
    strongest = np.percentile(density @ unmixing.T, 99, axis=0)
    if np.ptp(angles) < 0.02 or strongest.min() <= 0:
        return None
    return np.column_stack([_STAINS * (_STRONGEST / strongest) @ unmixing, np.zeros(3)])


def _reinhard(pixels: np.ndarray) -> np.ndarray | None:
    lab = _lab(pixels[None])[0].astype(np.float64)
    deviation = lab.std(axis=0)
    if deviation.min() < 0.1:
        return None
    gain = LAB_TARGET[1] / deviation
    return np.column_stack([np.diag(gain), LAB_TARGET[0] - gain * lab.mean(axis=0)])


def _lab(pixels: np.ndarray) -> np.ndarray:
    # OpenCV's own interpolates in a table, and is off by several levels once the contrast has been stretched.
    xyz = cv2.transform(cv2.LUT(pixels, _LINEAR), _TO_XYZ)
    return cv2.transform(np.where(xyz > 0.008856, cv2.pow(xyz, 1 / 3), 7.787 * xyz + 16 / 116), _TO_LAB)


_FITS: dict[str, Callable[[np.ndarray], np.ndarray | None]] = {"macenko": _macenko, "reinhard": _reinhard}
