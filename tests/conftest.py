import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder with `data/` and `golden/`, which may not be shipped."""
    if not os.environ.get("MECHTASK_SHARED"):
        pytest.skip("MECHTASK_SHARED is not set")
    return Path(os.environ["MECHTASK_SHARED"]).resolve()
