"""Common architectures with seeded random weights, which need no download and run as fast as trained ones."""

import timm
import torch


def _seeded(architecture, **options):
    torch.manual_seed(0)
    return timm.create_model(architecture, num_classes=0, **options).eval()


def resnet50():
    model = _seeded("resnet50", zero_init_last=False)
    model.layer4 = torch.nn.Identity()
    return model


def vit_l():
    return _seeded("vit_large_patch16_224", weight_init="skip")


def vit_h():
    return _seeded("vit_huge_patch14_224", weight_init="skip")
