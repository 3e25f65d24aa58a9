import pytest

from wsi_features.api.prediction import saving
from wsi_features.pages.results import figures


@pytest.fixture
def without_figures(monkeypatch):
    """Skip the figures, which take most of the time. A command that `run` starts still draws them."""
    monkeypatch.setattr(figures, "_figures", lambda *_: iter(()))


@pytest.fixture
def without_heatmaps(monkeypatch):
    monkeypatch.setattr(saving, "write_heatmaps", lambda *_: {})
