"""Feeds the parsers forged input under a memory cap. Linux only.

    python -m tests.fuzz [names] --seconds 600
    python -m tests.fuzz archive --replay build/fuzz/archive-0-123

Each target runs in a process of its own, and the input of each distinct fault is kept as a folder.
"""

import argparse
import faulthandler
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

WARM_UP, COMPILING = 100, 300  # the first inputs may compile kernels, for so many seconds each
WAITING = 600  # seconds on the clock, for a hang that uses no CPU


def keep(folder, name, number, options):
    kept = options.keep / f"{name}-{options.seed}-{number}"
    shutil.copytree(folder, kept, dirs_exist_ok=True)
    print(f"{name}: FAULT, whose input is in {kept}", flush=True)


def fuzz(name, folder, number, options):
    from tests.fuzz.targets import attempt

    warnings.simplefilter("ignore")  # about rare dtypes, and overflows of forged scales
    faulthandler.enable()
    for timer in (signal.SIGPROF, signal.SIGALRM):  # they end the process, even inside a kernel
        faulthandler.register(timer, chain=True)
    resource.setrlimit(resource.RLIMIT_DATA, (options.memory << 20,) * 2)
    faults, accepted, start = set(), 0, time.process_time()
    while number.value < WARM_UP or time.process_time() - start < options.seconds:
        number.value += 1
        signal.setitimer(signal.ITIMER_PROF, options.patience if number.value > WARM_UP else COMPILING)
        signal.alarm(WAITING)
        try:
            accepted += attempt(name, f"{options.seed} {number.value}", folder)
        except Exception as error:
            place = type(error), *(frame.lineno for frame in traceback.extract_tb(error.__traceback__)[-2:])
            if place not in faults:
                faults.add(place)
                print(traceback.format_exc(-4)[:2000], file=sys.stderr)
                keep(folder, name, number.value, options)
        start = time.process_time() if number.value == WARM_UP else start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(
        f"{name}: {time.process_time() - start:.0f} s of CPU, {number.value:,} inputs, {accepted:,} accepted,"
        f" {len(faults)} faults, {peak} MiB resident under a cap of {options.memory}"
    )
    sys.exit(bool(faults))


def main():
    # Threads' stacks would count against the cap, and no forged name may lead to a request.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    from tests.fuzz.targets import TARGETS

    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=float, default=600, help="of CPU time for each target")
    parser.add_argument("--patience", type=float, default=10, help="seconds of CPU time for one input")
    parser.add_argument("--memory", type=int, default=1024, help="MiB of data, torch's own included")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, default=Path("build/fuzz"), help="where failing inputs go")
    parser.add_argument("--replay", type=Path, help="a kept input, to read once with no limits")
    options, failed = parser.parse_args(), False
    if set(options.names) - set(TARGETS) or (options.replay and len(options.names) != 1):
        parser.error(f"the targets are {', '.join(TARGETS)}, and --replay takes one")
    if options.replay:
        return print("accepted" if TARGETS[options.names[0]][1](options.replay) else "refused")
    signal.signal(signal.SIGINT, lambda *_: setattr(options, "seconds", 0))  # Ctrl-C still gives the counts
    for name in options.names or TARGETS:
        with tempfile.TemporaryDirectory() as scratch:
            folder, number = Path(scratch) / "input", multiprocessing.RawValue("q")
            child = multiprocessing.get_context("fork").Process(
                target=fuzz, args=(name, folder, number, options)
            )
            child.start()
            child.join()
            if child.exitcode < 0:
                print(f"{name}: {signal.strsignal(-child.exitcode)}")
                keep(folder, name, number.value, options)
            failed |= child.exitcode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
