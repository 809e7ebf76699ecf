import pytest

from tests.support.streams import SavedFeed, generate_payments


@pytest.fixture(scope="session")
def saved_champion(tmp_path_factory):
    directory = tmp_path_factory.mktemp("champion")
    return SavedFeed(directory, generate_payments(), lambda feed: feed.run_retraining(24))


@pytest.fixture
def feed(saved_champion, home, tmp_path):
    """A feed whose version 1 became champion on day 24."""
    return saved_champion.restore(home, tmp_path)
