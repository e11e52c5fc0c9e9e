import pytest

from tests.answers.trainers import draw_sets


@pytest.fixture(scope="session")
def sets(tmp_path_factory):
    """A folder with a set for each task. No test may change it."""
    return draw_sets(tmp_path_factory.mktemp("sets"))
