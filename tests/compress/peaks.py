"""Run command lines in turn, in this process, and print each one's peak of anonymous memory. Linux only."""

import gc
import json
import re
import shlex
import sys
import threading
import time
from contextlib import redirect_stdout
from pathlib import Path

from turnout.cli import main
from turnout.compress import metrics
from turnout.compress.memory import release_freed_memory


def anonymous_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def watch():
    while True:
        peaks[-1] = max(peaks[-1], anonymous_bytes())
        time.sleep(0.002)


if __name__ == "__main__":
    peaks, metrics._TIMED_TOKENS = [0], 1
    threading.Thread(target=watch, daemon=True).start()
    for line in sys.argv[1:]:
        gc.collect()
        release_freed_memory()
        peaks.append(0)
        with redirect_stdout(sys.stderr):
            assert main(shlex.split(line)) == 0
    print(json.dumps(peaks[1:]))
