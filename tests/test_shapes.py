import pytest
import torch
from jaxtyping import Float
from torch import Tensor

import turnout
from tests.shapes import checked


def test_a_wrong_annotation_fails_its_test():
    def transposed(x: Float[Tensor, "rows columns"]) -> Float[Tensor, "rows columns"] | None:
        return x.T

    assert checked(transposed)(torch.ones(2, 2)).shape == (2, 2)
    with pytest.raises(AssertionError, match="transposed: return is no"):
        checked(transposed)(torch.ones(2, 3))


def test_turnouts_functions_and_methods_are_checked():
    for function in (turnout.apply_experts, turnout.MoE.forward):
        assert function.__code__ is not function.__wrapped__.__code__
