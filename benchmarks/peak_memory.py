"""Run a ghostprefix command, and print this process's peak resident memory. Use it in place of `-m ghostprefix`."""

import os
import resource
import sys

from ghostprefix.cli.terminal import main

if __name__ == "__main__":
    main(standalone_mode=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    print(f"process {os.environ.get('RANK', 0)}: {peak:.2f} GiB at its peak", file=sys.stderr)
