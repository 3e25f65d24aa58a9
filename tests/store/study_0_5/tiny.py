"""The encoder that made the stored outputs beside it."""

from torch import nn

from wsi_features import Encoder, Preprocessing


def tiny():
    module = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
    return Encoder(module=module, preprocessing=Preprocessing(resize=32), mpp=2, patch_size=32)
