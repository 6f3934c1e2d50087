import pytest

import regraft as rg


@pytest.fixture(params=[1, 3])
def threads(request):
    before = rg.get_threads()
    rg.set_threads(request.param)
    yield
    rg.set_threads(before)
