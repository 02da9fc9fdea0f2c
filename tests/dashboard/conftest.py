import pytest

from tests.dashboard.runs import served, write_eventful_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Live, as far as the dashboard can tell, and never written to again."""
    run = write_eventful_run(tmp_path_factory.mktemp("operators-own-folder") / "run")
    with served(run.folder, hosts=["run.example.org"]) as run.client:
        yield run
