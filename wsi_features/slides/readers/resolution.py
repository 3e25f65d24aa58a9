"""A slide's µm per pixel: believed only when it is plausible, and never assumed."""

from dataclasses import dataclass

from wsi_features.base.errors import UnitError
from wsi_features.slides.readers.base import SlideInfo

PLAUSIBLE_MPP = (0.05, 40)
_MAX_ANISOTROPY = 0.02
_REMEDY = (
    "Give its level-0 µm per pixel in an mpp column of the list (about 0.25 for a 40x scan, 0.5 for 20x). "
    "predict also takes it as --mpp."
)


@dataclass(frozen=True)
class Resolution:
    mpp: float | None
    source: str = ""
    problem: str = ""

    def required(self) -> float:
        if self.mpp is None:
            raise UnitError(self.problem, _REMEDY)
        return self.mpp


def resolution_of(info: SlideInfo, listed: float | None) -> Resolution:
    """Return the list's mpp if it has one and else the file's, or the reason why it cannot be used."""
    stated = info.mpp
    source = info.mpp_source
    if listed is not None:
        stated = (listed, listed)
        source = "list"
    if stated is None:
        return Resolution(None, problem="The slide does not say its resolution (mpp).")
    x, y = stated
    if not PLAUSIBLE_MPP[0] <= x <= PLAUSIBLE_MPP[1]:
        return Resolution(None, source, f"Its mpp of {x:.4g}, from the {source}, is implausible.")
    if not abs(x - y) <= _MAX_ANISOTROPY * x:
        return Resolution(None, source, f"Its mpp, from the {source}, is implausible: {x:.4g} in x and {y:.4g} in y.")
    return Resolution((x + y) / 2, source)
