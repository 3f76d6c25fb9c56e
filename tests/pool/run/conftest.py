import pytest

from slurmkit.pool.run import commands


@pytest.fixture(params=["bash", "sh"])
def shell(request, monkeypatch):
    """Lines that run in this process get this shell."""
    monkeypatch.setattr(commands, "_shell", lambda: request.param)
    return request.param
