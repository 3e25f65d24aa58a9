"""Encoders that cost next to nothing, so that reading is what is measured."""

from torch import nn

from wsi_features import Encoder, Preprocessing


class Corner(nn.Module):
    def forward(self, images):
        return images[:, :, :4, :4].flatten(1)


def free():
    return Corner()


def second():
    return Corner()


def third():
    return Corner()


def tiny():
    return Encoder(module=Corner(), preprocessing=Preprocessing(resize=None))
