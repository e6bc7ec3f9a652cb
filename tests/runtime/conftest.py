import pytest

from tests.runtime.stand_in import StandInDriver


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """An empty cache, whose folder does not exist yet."""
    monkeypatch.setenv("JITKERN_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.delenv("JITKERN_ON_MISS", raising=False)
    return tmp_path / "kernels"


@pytest.fixture
def stand_in(monkeypatch):
    return StandInDriver(monkeypatch)
