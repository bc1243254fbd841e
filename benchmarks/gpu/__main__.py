"""Check the back ends on a GPU, train the default model with them, and time them."""

import argparse
import subprocess
import sys
import time
import traceback
from itertools import chain

import torch
import triton

from benchmarks.gpu import checks, models, speed, training

PARTS = {
    "checks": [checks.jobs],
    "training": [training.jobs],
    "speed": [speed.jobs],
    "graphs": [checks.graph_jobs, speed.graph_jobs],
    "models": [models.jobs],
}
SECONDS_IN_ALL, SECONDS_FOR_ONE = 465, 210


def run_here(part: str, device: torch.device) -> bool:
    began, passed = time.perf_counter(), True
    for title, job in chain.from_iterable(jobs(device) for jobs in PARTS[part]):
        try:
            torch.manual_seed(0)
            outcome = job() or "passed"
        except Exception:  # one fault must not hide the other results
            outcome, passed = f"FAILED\n{traceback.format_exc()}", False
        print(f"[{time.perf_counter() - began:3.0f} s] {title}: {outcome}", flush=True)
    return passed


def run_apart(part: str, seconds: float) -> bool:
    """A fault on the device spoils its process."""
    print(f"\n# {part}", flush=True)
    command = [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], "--only", part]
    try:
        return subprocess.run(command, timeout=seconds).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"Out of time. `--only {part}` has no limit.", flush=True)
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument(
        "--rehearse", action="store_true", help="run on the CPU, at tiny sizes, under TRITON_INTERPRET=1"
    )
    arguments = parser.parse_args()
    if not arguments.rehearse and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    if arguments.only:
        sys.exit(not run_here(arguments.only, torch.device("cpu" if arguments.rehearse else "cuda")))

    name = "a rehearsal, whose times mean nothing" if arguments.rehearse else torch.cuda.get_device_name()
    print(f"torch {torch.__version__}, Triton {triton.__version__}, {name}")
    deadline = time.monotonic() + SECONDS_IN_ALL
    if failed := [
        part for part in PARTS if not run_apart(part, min(SECONDS_FOR_ONE, deadline - time.monotonic()))
    ]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
