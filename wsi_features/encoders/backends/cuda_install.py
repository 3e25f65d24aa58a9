"""Whether the installed PyTorch suits the machine's NVIDIA cards and driver, and which one would."""

import re
import subprocess
from contextlib import suppress
from typing import NamedTuple

from wsi_features.base.errors import RunError

_LEAST_DRIVER = {11: 450, 12: 525, 13: 580}  # by CUDA's major version
# PyTorch's builds, newest first: the index, CUDA's major version, and the compute capabilities that it serves.
_BUILDS = (("cu130", 13, range(75, 130)), ("cu126", 12, range(50, 100)))


class Card(NamedTuple):
    name: str
    capability: int  # 70 for 7.0
    driver: int | None


def why_unavailable() -> RunError | None:
    """Explain why PyTorch sees no GPU, or return None if the driver lists none either."""
    import torch

    cards = _listed_cards()
    if not cards:
        return None
    card = cards[0]
    cuda = torch.version.cuda
    if not cuda:
        return RunError(f"This PyTorch was built without CUDA, so it cannot use the {card.name}.", _remedy(card))
    cuda_major = int(cuda.split(".")[0])
    least = _LEAST_DRIVER.get(cuda_major, 0)
    if (card.driver or 0) < least:
        cause = f"This PyTorch needs NVIDIA's driver {least} for CUDA {cuda}, and the {card.name} has {card.driver}."
        return RunError(cause, _remedy(card))
    return RunError(
        f"The driver lists a {card.name}, but PyTorch cannot start CUDA.",
        "Check CUDA_VISIBLE_DEVICES, try another node, or use --device cpu.",
    )


def lacks_kernels(index: int) -> RunError | None:
    """Return the error to raise if this PyTorch has no kernels for the card, and else None."""
    import torch

    targets = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    major, minor = torch.cuda.get_device_capability(index)
    capability = 10 * major + minor
    if not targets or any(_runs_on(capability, kind, int(built_for)) for kind, built_for in targets):
        return None
    name = torch.cuda.get_device_name(index)
    listed = _listed_cards()
    driver = listed[0].driver if listed else None
    card = Card(name, capability, driver)
    return RunError(f"This PyTorch has no kernels for the {card.name} (capability {major}.{minor}).", _remedy(card))


def _runs_on(capability: int, kind: str, built_for: int) -> bool:
    """A kernel (sm) runs on later cards of its own generation, and portable code (compute) on any later card."""
    if kind == "sm" and built_for // 10 != capability // 10:
        return False
    return built_for <= capability


def _remedy(card: Card) -> str:
    import torch

    serving = [(index, _LEAST_DRIVER[cuda]) for index, cuda, served in _BUILDS if card.capability in served]
    for index, least in serving:
        if not card.driver or card.driver >= least:
            release = torch.__version__.partition("+")[0]
            packages = f"torch=={release} torchvision"
            command = f"pip install --force-reinstall {packages} --index-url https://download.pytorch.org/whl/{index}"
            return f"Use --device cpu, or install the build that fits: {command}"
    if serving:
        _, oldest_driver = serving[-1]
        return f"Have the driver updated to {oldest_driver} or later, or use --device cpu."
    return "Use another GPU, or --device cpu."


def _listed_cards() -> list[Card]:
    """Ask the driver for its cards. The list is empty if there is no driver."""
    command = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        text = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
        rows = re.findall(r"^(.+), (\d+)\.(\d), (\d+)", text, re.MULTILINE)
        return [Card(name, int(major + minor), int(driver)) for name, major, minor, driver in rows]
    return []
