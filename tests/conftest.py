import os

import pytest
from hypothesis import settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("tests.support")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["WSI_FEATURES_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cohort(tmp_path):
    from tests.support import make_cohort

    return make_cohort(tmp_path, [400, 300])
