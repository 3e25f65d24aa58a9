"""The other ways to do the job, each with the same model and patches. Imports nothing of wsi_features.

python contender.py {plain,lazyslide,slide2vec} MODEL COHORT OUT BATCH WORKERS
"""

import sys
from dataclasses import MISSING, fields
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import nn
from torchvision import transforms

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)


class ClassToken(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return self.model(pixel_values=images).last_hidden_state[:, 0]


class Corner(nn.Module):
    def forward(self, images):
        return images[:, :, :4, :4].flatten(1)


def load_model(name):
    """The module and its geometric preprocessing."""
    if name == "dinov2":
        from transformers import AutoModel

        steps = [transforms.Resize(256, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(224)]
        return ClassToken(AutoModel.from_pretrained("facebook/dinov2-small")).eval(), steps
    if name == "resnet50":
        import timm

        model = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0)
        model.layer4 = nn.Identity()
        return model.eval(), [transforms.Resize(224)]
    return Corner(), [transforms.Resize(224)]


def to_tensor(steps):
    return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


class Patches(torch.utils.data.Dataset):
    def __init__(self, path, coords, level, size, transform):
        self.path = path
        self.coords = coords
        self.level = level
        self.size = size
        self.transform = transform
        self.slide = None

    def __len__(self):
        return len(self.coords)

    def __getitem__(self, index):
        import openslide

        self.slide = self.slide or openslide.OpenSlide(self.path)
        image = self.slide.read_region(self.coords[index].tolist(), self.level, (self.size, self.size))
        return self.transform(image.convert("RGB"))


def plain(model, steps, path, coords, level, size, batch, workers, out):
    loader = torch.utils.data.DataLoader(
        Patches(path, coords, level, size, to_tensor(steps)), batch, num_workers=workers
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.inference_mode():
        return torch.cat([model.to(device)(images.to(device)).cpu().clone() for images in loader])


def lazyslide(model, steps, path, coords, level, size, batch, workers, out):
    import lazyslide
    import wsidata

    slide = wsidata.open_wsi(path, reader="openslide", store=str(out / "store"), attach_thumbnail=False)
    wsidata.io.add_tiles(slide, "tiles", coords, wsidata.TileSpec.from_wsidata(slide, size), np.zeros(len(coords), int))
    options = {"transform": to_tensor([transforms.ToPILImage(), *steps]), "batch_size": batch, "num_workers": workers}
    features = lazyslide.tl.feature_extraction(
        slide, model, model_name="m", pbar=False, return_features=True, **options
    )
    return torch.as_tensor(features)


def slide2vec(model, steps, path, coords, level, size, batch, workers, out):
    import hs2p
    import openslide
    import slide2vec
    from hs2p.tiling.result import TileGeometry, TilingResult

    class Resized(nn.Module):  # slide2vec feeds the patches as they are cut
        def __init__(self):
            super().__init__()
            self.steps = transforms.Compose(steps)
            self.model = model

        def forward(self, images):
            return self.model(self.steps(images))

    with torch.no_grad():
        width = model(torch.zeros(1, 3, 224, 224)).shape[1]

    @slide2vec.register_encoder(
        "m",
        encode_dim=width,
        input_size=size,
        supports_variable_input_size=False,
        supported_spacing_um=0.5,
        precision="fp32",
    )
    class Same(slide2vec.TorchTileEncoder):
        def __init__(self, *, output_variant=None):
            super().__init__(
                Resized(), encode_dim=width, input_size=size, mean=MEAN, std=STD, output_variant=output_variant
            )

    slide = openslide.OpenSlide(path)
    geometry = TileGeometry(
        x=coords[:, 0], y=coords[:, 1], tissue_fractions=np.ones(len(coords)), read_level=level,
        requested_tile_size_px=size, read_tile_size_px=size, tile_size_lv0=size, is_within_tolerance=True,
        requested_spacing_um=0.5, read_spacing_um=0.5, base_spacing_um=0.5, overlap=0, min_tissue_fraction=0,
        slide_dimensions=list(slide.dimensions), level_downsamples=list(slide.level_downsamples),
    )  # fmt: skip
    segmentation = [item.name for item in fields(TilingResult) if item.default is MISSING][7:]  # required, but unused
    tiling = TilingResult(
        tiles=geometry, sample_id="s", image_path=path, backend="openslide", requested_backend="openslide",
        tolerance=0.05, step_px_lv0=size, **dict.fromkeys(segmentation, 1),
    )  # fmt: skip
    grid = {"requested_spacing_um": 0.5, "requested_tile_size_px": size, "tolerance": 0.05, "overlap": 0.0}
    (artifact,) = slide2vec.Model.from_preset("m").embed_tiles(
        [{"sample_id": "s", "image_path": path}],
        [tiling],
        preprocessing=slide2vec.PreprocessingConfig(tiling=hs2p.TilingConfig(**grid, backend="openslide")),
        execution=slide2vec.ExecutionOptions(
            output_dir=out, batch_size=batch, num_workers_per_gpu=workers, precision="fp32"
        ),
    )
    return torch.load(artifact.path)


def main(contender, name, cohort, out, batch, workers):
    model, steps = load_model(name)
    Path(out).mkdir(parents=True)
    for bag_path in Path(cohort, "patches").iterdir():
        with h5py.File(bag_path) as bag:
            coords = bag["coords"][:]
            attributes = dict(bag["coords"].attrs)
        geometry = coords, int(attributes["patch_level"]), int(attributes["patch_size"])
        (path,) = Path(cohort, "slides").glob(f"{bag_path.stem}.*")
        features = globals()[contender](model, steps, path, *geometry, int(batch), int(workers), Path(out))
        torch.save(features, Path(out, f"{bag_path.stem}.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
