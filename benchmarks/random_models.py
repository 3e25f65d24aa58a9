"""Common architectures with seeded random weights, which need no download and run as fast as trained ones."""

import timm
import torch
from torch import nn

_POOL_SIZE = 1 << 24  # more values than any one tensor has


def fill_randomly(model):
    """Give a transformer the usual initial weights.

    Each tensor is cut from one pool of random values, since drawing all those of ViT-H takes many seconds.
    """
    generator = torch.Generator().manual_seed(0)
    largest = max(values.numel() for values in model.parameters())
    pool = 0.02 * torch.randn(min(4 * largest, _POOL_SIZE), generator=generator)
    with torch.no_grad():
        for values in model.parameters():
            start = int(torch.randint(len(pool) - values.numel(), (), generator=generator))
            values.copy_(pool[start : start + values.numel()].view_as(values))
        for layer in model.modules():
            if isinstance(layer, nn.LayerNorm):
                layer.reset_parameters()
    return model.eval()


def _vision_transformer(architecture, **options):
    return fill_randomly(timm.create_model(architecture, num_classes=0, weight_init="skip", **options))


def _with_statistics(model):
    """Give each batch norm something to do. Gains below 1 keep a deep network's values within fp16's range."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.6, 1.0)
            nn.init.normal_(layer.running_mean, std=0.1)
            nn.init.uniform_(layer.running_var, 0.8, 1.2)
    return model.eval()


def resnet50():
    torch.manual_seed(0)
    model = timm.create_model("resnet50", num_classes=0)
    model.layer4 = nn.Identity()
    return _with_statistics(model)


def vit_l():
    return _vision_transformer("vit_large_patch16_224")


def vit_h():
    return _vision_transformer("vit_huge_patch14_224")


def tiny_convnet():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3, stride=16), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return _with_statistics(nn.Sequential(*layers))


def tiny_vit():
    return _vision_transformer("vit_tiny_patch16_224", patch_size=56, embed_dim=12, depth=1)
