"""Building the package on a machine that cannot compile the kernel."""

import os
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest


@pytest.mark.slow
def test_without_a_compiler_the_wheel_holds_the_python_alone(tmp_path):
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path]
    subprocess.run([*build, Path(__file__).parents[2]], env=os.environ | {"CXX": "false"}, check=True)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    with ZipFile(wheel) as archive:
        assert "turnout/layer/moe.py" in archive.namelist()
        assert not [name for name in archive.namelist() if name.endswith(".so")]
