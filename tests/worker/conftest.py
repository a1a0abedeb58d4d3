import pytest


@pytest.fixture(params=["sqlite", "redis"])
def each_store(request, project, new_store):
    """Runs the test with a SQL store and with a Redis store."""
    project.configure(CONVOY_STORE=new_store(request.param))
