import pytest

from tests.support import models


@pytest.fixture(scope="session")
def base(llama):
    return models.load(llama)
