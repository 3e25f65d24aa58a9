"""Two test patches, and how each preset's authors prepare them, written out with torchvision."""

import torch
from PIL import Image
from torchvision import transforms

from tests.support import tissue

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
HALF = (0.5,) * 3, (0.5,) * 3
HOPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
HIBOU = (0.7068, 0.5755, 0.7220), (0.1950, 0.2316, 0.1816)
LUNIT = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)
RECIPES = {  # by the start of the name: resize, crop, filter, statistics
    "resnet50_baseline": (300, 300, "bilinear", IMAGENET),
    "resnet uni phikon openmidnight openpath ctranspath chief": (224, 224, "bilinear", IMAGENET),
    "conch_v1": (448, 448, "bicubic", CLIP),
    "conch_v15": (448, 448, "bilinear", IMAGENET),
    "virchow phikon_v2 gpfm keep": (224, 224, "bicubic", IMAGENET),
    "gigapath dinov2": (256, 224, "bicubic", IMAGENET),
    "dinov2_large_reg_336": (336, 336, "bicubic", IMAGENET),
    "hoptimus": (224, 224, "bilinear", HOPTIMUS),
    "h0-mini": (224, 224, "bicubic", HOPTIMUS),
    "hibou": (224, 224, "bicubic", HIBOU),
    "midnight kaiko": (224, 224, "bilinear", HALF),
    "lunit": (224, 224, "bilinear", LUNIT),
    "dinov3": (256, 256, "bicubic", IMAGENET),
    "plip quiltnet biomedclip conch_v1_224": (224, 224, "bicubic", CLIP),
    "rad-dino": (518, 518, "bicubic", ((0.5307,) * 3, (0.2583,) * 3)),
}
PATCHES = [tissue(300, 300, seed) for seed in range(2)]
SHALLOW = {"depth": 2}


def reference_inputs(name):
    """Return PATCHES as the authors' transform gives them. The longest start of the name decides the recipe."""
    matching = {}
    for starts, recipe in RECIPES.items():
        for start in starts.split():
            if name.startswith(start):
                matching[start] = recipe
    resize, crop, interpolation, statistics = matching[max(matching, key=len)]
    steps = [transforms.Resize(resize, transforms.InterpolationMode(interpolation)), transforms.CenterCrop(crop)]
    transform = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(*statistics)])
    return torch.stack([transform(Image.fromarray(patch)) for patch in PATCHES])
