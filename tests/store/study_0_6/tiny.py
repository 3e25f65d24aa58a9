"""The encoders that made the stored outputs beside it."""

from torch import nn

from wsi_features import Encoder, Preprocessing


def tiny():
    module = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
    return Encoder(module=module, preprocessing=Preprocessing(resize=16), mpp=0.5, patch_size=16)


def peaks():
    module = nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten())
    return Encoder(module=module, preprocessing=Preprocessing(resize=16), mpp=0.5, patch_size=16)
