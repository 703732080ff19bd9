"""What the benchmarks share: a clock, a process meter and a Markdown table."""

import os
import subprocess
import sys
import time

import numpy as np

REID_JAX = [sys.executable, "-c", "from reid_jax.commands import main; main()"]


def best_of(repeats, function):
    """Return the least seconds that a function took, and its result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def device_kind():
    """Return the name of JAX's first device. Asking here would hold on to it."""
    code = "import jax; print(jax.devices()[0].device_kind)"
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def whole_process(*command):
    """Return a command's seconds and peak megabytes."""
    # A child's peak starts at its parent's size, so a small go-between starts it.
    meter = (
        "import os, subprocess as s, sys, time; start = time.perf_counter()\n"
        "_, status, use = os.wait4(s.Popen(sys.argv[1:], stdout=s.DEVNULL).pid, 0)\n"
        "print(time.perf_counter() - start, use.ru_maxrss / 1024); sys.exit(status != 0)"
    )
    done = subprocess.run(
        [sys.executable, "-c", meter, *map(str, command)], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return tuple(map(float, done.stdout.split()))


def print_row(*cells):
    print(
        "|",
        " | ".join(
            f"{c:.3g}"
            if isinstance(c, float) and c < 1000
            else f"{c:,.0f}"
            if isinstance(c, float)
            else str(c)
            for c in cells
        ),
        "|",
        flush=True,
    )


def print_header(*names):
    print(f"\n{os.process_cpu_count()} CPU cores\n")
    print_row(*names)
    print_row(*["---"] * len(names))


def features_for(people, width, rng):
    """Return features that are about as hard as real ones: a look for each person, plus noise."""
    looks = rng.standard_normal((people.max() + 1, width), np.float32)
    noise = rng.standard_normal((len(people), width), np.float32)
    return looks[people] + noise * np.float32(0.45 * width**0.25)
