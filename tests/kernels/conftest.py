import pytest
import torch

from turnout.kernels import backends, library

VARIANTS = library.runnable_variants()


@pytest.fixture
def reload_library():
    def forget():
        library.load_library.cache_clear()
        backends._missing_kernel.cache_clear()

    forget()
    yield
    forget()


@pytest.fixture(params=VARIANTS)
def variant(request, monkeypatch, reload_library):
    monkeypatch.setenv(library.VARIANT_VARIABLE, request.param)
    assert library.load_library().variant == request.param
    return request.param


@pytest.fixture(params=["reference", "torch", *VARIANTS])
def backend(request, monkeypatch, reload_library):
    """Every back end, and the native one in every variant that this processor runs."""
    if request.param not in VARIANTS:
        return request.param
    monkeypatch.setenv(library.VARIANT_VARIABLE, request.param)
    return "native"


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
