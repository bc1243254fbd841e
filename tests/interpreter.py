"""Without a GPU the Triton kernels run in its interpreter. Import this before all that may load Triton."""

import os
import sys

import torch

if not torch.cuda.is_available():
    assert "triton" not in sys.modules, "Triton reads this variable when it is first imported"
    os.environ["TRITON_INTERPRET"] = "1"
