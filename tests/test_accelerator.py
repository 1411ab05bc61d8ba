import subprocess
import sys
from pathlib import Path

import pytest
import torch

CHECKS = Path(__file__).with_name("on_an_accelerator.py")


@pytest.mark.slow
@pytest.mark.skipif(torch.accelerator.is_available(), reason="a process has only one kind of accelerator")
def test_every_public_function_on_a_stand_in():
    pytest.importorskip("accelerate")
    run = subprocess.run([sys.executable, "-m", "pytest", "-n0", "-q", CHECKS], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
