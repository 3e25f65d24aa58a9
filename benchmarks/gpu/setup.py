"""What differs between a run on a card and a run without one: the device, the models and the sizes."""

from dataclasses import dataclass
from pathlib import Path

import torch

from wsi_features.encoders.backends.devices import choose_devices, device_name


@dataclass(frozen=True, kw_only=True)
class Setup:
    root: Path
    description: str
    devices: list[str]  # for a `Backend`, where cpu:0 takes a GPU's route
    command_device: str  # for --device
    card_id: str | None  # for nvidia-smi
    models: dict[str, str]  # the function of random_models.py that plays each part
    slide_encoders: tuple[str, ...]
    batch_size: int
    timed_seconds: float
    slide_patches: int
    slide_copies: int
    kill_patches: int
    bag_patches: int  # for a slide encoder
    training_shape: tuple[int, int, int]  # bags, patches and values

    @property
    def device(self):
        return self.devices[0]


def find_setup(root):
    devices = choose_devices("auto", print)
    if not devices[0].startswith("cuda"):
        return without_card(root)
    return on_cards(root, devices)


def on_cards(root, devices):
    return Setup(
        root=root,
        description=f"{len(devices)} × {device_name(devices[0])}, PyTorch {torch.__version__}",
        devices=devices,
        command_device=devices[0],
        card_id=f"GPU-{torch.cuda.get_device_properties(devices[0]).uuid}",
        models={"resnet50": "resnet50", "vit_l": "vit_l", "vit_h": "vit_h"},
        slide_encoders=("titan", "prism", "gigapath"),
        batch_size=128,
        timed_seconds=6,
        slide_patches=10_000,
        slide_copies=200,
        kill_patches=20_000,
        bag_patches=20_000,
        training_shape=(50, 2000, 1024),
    )


def without_card(root):
    return Setup(
        root=root,
        description="No GPU, so tiny models run on the CPU, and the figures mean nothing",
        devices=["cpu:0"],
        command_device="cpu",
        card_id=None,
        models={"resnet50": "tiny_convnet", "vit_l": "tiny_vit"},
        slide_encoders=("titan",),
        batch_size=4,
        timed_seconds=0.3,
        slide_patches=64,
        slide_copies=30,
        kill_patches=300,
        bag_patches=16,
        training_shape=(20, 8, 16),
    )
