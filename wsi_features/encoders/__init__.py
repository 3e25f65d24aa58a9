"""Encoders: presets, loading, preprocessing, and the back ends that run them."""

import os
import sys

# Set here because timm and transformers import the hub client too, which reads the variable only once.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
_hub_constants = sys.modules.get("huggingface_hub.constants")
if _hub_constants:  # the calling program has imported it already
    vars(_hub_constants)["HF_HUB_DISABLE_TELEMETRY"] = True
