"""The software model of AMX, on which its GEMMs are tested, and the check of real tiles at first use."""

import subprocess
from pathlib import Path

import pytest
import torch

from tests.kernels.problems import Problem, assert_agree, exact, relative_error, solve
from turnout import _library as library

pytestmark = pytest.mark.skipif("amx_model" not in library.runnable_variants(), reason="it needs AVX2")

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def multiply_tiles(tmp_path_factory):
    program = tmp_path_factory.mktemp("amx") / "rules"
    flags = ["-std=c++20", "-mavx2", "-mfma", "-mf16c", "-DTURNOUT_AMX_MODEL", "-I", HERE.parents[1] / "csrc"]
    subprocess.run(["g++", *flags, HERE / "amx_rules.cpp", "-o", program], check=True)

    def multiply(sums, a, b, mistake="none"):
        """sums + a @ b, for [16, 16] + [16, 32] @ [32, 16]."""
        tiles = sums, a.bfloat16(), b.bfloat16().view(16, 2, 16).mT.contiguous()
        data = b"".join(tile.view(torch.uint8).numpy().tobytes() for tile in tiles)
        result = subprocess.run([program, mistake], input=data, capture_output=True)
        if result.returncode:
            raise RuntimeError(result.stderr.decode())
        return torch.frombuffer(bytearray(result.stdout), dtype=torch.float32).view(16, 16)

    return multiply


@pytest.mark.slow
def test_the_model_multiplies_and_takes_subnormal_numbers_as_zero(multiply_tiles):
    sums, a, b = torch.randn(16, 16), torch.randn(16, 32).bfloat16(), torch.randn(32, 16).bfloat16()
    assert relative_error(multiply_tiles(sums, a, b), sums + a.double() @ b.double()) < 1e-6
    for left, right in [(1e-39, 1e30), (1e-22, 1e-22)]:  # an input, and a result
        assert not multiply_tiles(0 * sums, torch.full((16, 32), left), torch.full((32, 16), right)).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "rule"),
    [
        ("reserved", "reserved bytes must be zero"),
        ("too tall", "at most 16 rows"),
        ("ninth tile", "only eight tiles"),
        ("unused tile", "the tile is not configured"),
        ("released", "the tiles are not configured"),
        ("shapes", "shapes must agree"),
        ("same tile", "must differ"),
    ],
)
def test_the_model_faults_where_the_processor_would(multiply_tiles, mistake, rule):
    with pytest.raises(RuntimeError, match=rule):
        multiply_tiles(torch.zeros(16, 16), torch.zeros(16, 32), torch.zeros(32, 16), mistake)


def test_tiles_that_give_a_wrong_result_are_not_used(monkeypatch, reload_library):
    open_variant = library._open

    def with_broken_tiles(variant):
        functions = open_variant(variant)
        if variant == "amx_model":
            functions.turnout_linear_gradient = lambda *_: 0  # it succeeds, and writes nothing
        return functions

    monkeypatch.setattr(library, "_open", with_broken_tiles)
    monkeypatch.setenv(library.VARIANT_VARIABLE, "amx_model")
    with pytest.warns(RuntimeWarning, match="AMX tiles gave a wrong result"):
        assert library.load_library().variant == "avx2"
    problem = Problem(dtype=torch.bfloat16)
    assert_agree(solve(problem, "native"), exact(problem), problem.dtype)
