import functools

import pytest

from tests.support.chat_models import save_with_template
from tests.support.programs import program
from tests.support.scripted import scripted


@pytest.fixture(scope="session")
def with_template(tmp_path_factory):
    return functools.cache(lambda name: save_with_template(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def episodes(with_template, tmp_path):
    """`scripted`, by default with Qwen3's chat template."""
    program("bwrap")
    return lambda *arguments, template="qwen3", **options: scripted(
        tmp_path, with_template(template), *arguments, **options
    )
