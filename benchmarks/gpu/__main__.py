"""Check the back ends on a GPU, train the default model with them, and time them."""

import argparse
import sys
import time
import traceback

import torch
import triton

from benchmarks.gpu import checks, speed, training


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["checks", "training", "speed"])
    parser.add_argument(
        "--rehearse", action="store_true", help="run on the CPU, at tiny sizes, under TRITON_INTERPRET=1"
    )
    arguments = parser.parse_args()
    if not arguments.rehearse and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    device = torch.device("cpu" if arguments.rehearse else "cuda")
    name = "a rehearsal, whose times mean nothing" if arguments.rehearse else torch.cuda.get_device_name()
    print(f"torch {torch.__version__}, Triton {triton.__version__}, {name}", flush=True)

    began, failed = time.perf_counter(), []
    for part, module in {"checks": checks, "training": training, "speed": speed}.items():
        for title, job in module.jobs(device) if arguments.only in (None, part) else ():
            torch.manual_seed(0)
            try:
                outcome = job()
            except Exception:  # one fault must not hide the other results
                outcome = f"FAILED\n{traceback.format_exc()}"
                failed.append(title)
            print(f"[{time.perf_counter() - began:3.0f} s] {title}: {outcome or 'passed'}", flush=True)
    if failed:
        sys.exit(f"failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
