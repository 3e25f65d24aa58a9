"""The text of a file with slide encoders as a user would write them."""

USER_METHODS = """
import os, time, numpy as np, torch

def leftmost(features, coords):
    time.sleep(float(os.environ.get("TEST_BAG_SECONDS", 0)))
    if len(features) == int(os.environ.get("TEST_CRASH_AT", -1)):
        os.abort()
    return features[coords[:, 0].argmin()], np.arange(len(coords))

class Median(torch.nn.Module):
    def forward(self, features):
        return features.quantile(0.5, dim=1)

def median():
    return Median()

def wrong(features):
    return features.mean(axis=1)
"""
