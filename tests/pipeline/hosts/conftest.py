import pytest

from tests.pipeline.hosts import table


@pytest.fixture(params=table.DRIVERS)
def host(request):
    """Each host's driver in turn. See `script.Host`."""
    pytest.importorskip(table.DRIVERS[request.param][1])
    driver = table.driver(request.param)
    if reason := driver.cannot.get(request.node.originalname):
        pytest.skip(f"{request.param}: {reason}")
    for mark in request.node.iter_markers("needs"):
        for row in mark.args:
            if not table.can(driver, row):
                pytest.skip(f"{request.param}: {table.ROWS[row][0]}: {driver.cells[row]}")
    return driver


@pytest.fixture(params=[None, str], ids=["whole", "streamed"])
def how(request):
    return {"on_chunk": request.param}
