import gc
import os

import pytest
from hypothesis import settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # or PyTorch's idle threads spin on the other tests' core
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the same for NumPy's and SciPy's, which cannot be told to wait
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every new interpreter compiles the package again
pytest.register_assert_rewrite("tests.support")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One for all of xdist's processes, so that each model is converted once."""
    base = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base = base.parent
    os.environ["WSI_FEATURES_CACHE"] = str(base / "cache")
    gc.freeze()  # or each collection walks through all that PyTorch and transformers have imported


@pytest.fixture(scope="session", autouse=True)
def quick_pdf_fonts():
    """Embedding a TrueType font in each PDF takes a third of a small training, so only other processes do it."""
    from wsi_features.pages.results import plotting

    plotting.STYLE["pdf.fonttype"] = 3


@pytest.fixture
def cohort(tmp_path):
    from tests.support import make_cohort

    return make_cohort(tmp_path, [400, 300])
