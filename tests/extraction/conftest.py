import pytest

from wsi_features.base.remote import stores

pytest.register_assert_rewrite("tests.extraction.remote_slides")


@pytest.fixture(autouse=True)
def few_retries(monkeypatch):
    """Give up soon on a server that keeps failing."""
    monkeypatch.setattr(stores, "RETRIES", 2)
