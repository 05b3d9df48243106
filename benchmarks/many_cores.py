"""How much a training step could gain from many cores, found on one core by counting each kernel's tasks.

python benchmarks/many_cores.py [--cores 16] [--kernels] [NET...]

A step is cut up as for that many cores, and each call on its tape is timed on one thread. A call with n equal
tasks would take ceil(n / cores) / n of that time; Python's own time is not shared. The bound is the step's
time over the sum. It leaves out memory's bandwidth and the cost of starting and ending a kernel. Finer
cuts can add work: that is the step's time over that of a step which is cut up for one core.
"""

import argparse
import collections
import ctypes
import multiprocessing
import time

import numpy as np
from nets import NETS

import minicaffe
from minicaffe.backends.cpu.runtime import recording, threads
from minicaffe.formats.prototxt import parse_net, parse_solver

SOLVER = 'net: "-" base_lr: 0.001 lr_policy: "fixed" momentum: 0.9 weight_decay: 0.0005'

names = {}  # of the kernels, by the address that a tape has for each
calls = []  # of one step: a name, the number of tasks, and seconds


def naming_run(function, tasks, *arguments, run=threads.run, **options):
    run(function, tasks, *arguments, **options)
    if tasks and (tape := recording.current.tape):
        names[int(tape.page[1])] = function.function.__name__


def timed(name, tasks, function, *arguments):
    start = time.thread_time()
    function(*arguments)
    calls.append((name, tasks, time.thread_time() - start))


def timed_play(tape):
    shared = alone = threads._alone.pool.prepare(tape.room)
    for function, arguments in tape.calls:
        if function:
            timed("NumPy", 1, function, *arguments)
            continue
        start, end = arguments
        while start < end:
            words, address, tasks = (ctypes.c_int64 * 3).from_address(start)
            timed(names[address], tasks, threads.repeat, start, start + 8 * words, shared, alone)
            start += 8 * words


def least_step(solver, rounds):
    steps = []
    for _ in range(rounds):
        start = time.thread_time()
        solver.step(1)
        steps.append(time.thread_time() - start)
    return min(steps)


def measure(name, cores):
    """Each call's name, tasks and least seconds."""
    minicaffe.init_log(2)
    minicaffe.set_num_threads(cores)
    threads.run, threads._borrow_pool = naming_run, lambda: None
    draft, batch = NETS[name]
    solver = minicaffe.Solver(parse_solver(SOLVER), parse_net(draft().to_prototxt(batch, True)))
    random, blobs = np.random.default_rng(0), solver.net.blobs
    blobs["data"].data[...] = random.standard_normal(blobs["data"].shape)
    blobs["label"].data[...] = random.integers(10, size=batch)
    rounds = max(3, min(100, int(0.5 / least_step(solver, 4))))
    play = threads.play
    threads.play = lambda *arguments: None
    python = least_step(solver, 20)
    threads.play, steps = timed_play, []
    for _ in range(rounds):
        calls.clear()
        solver.step(1)
        steps.append(list(calls))
    threads.play = play
    for _ in range(100):
        timed("nothing", 1, threads.repeat, 0, 0, 0, 0)
    clock = min(calls[-100:])[2]  # what timing a call adds to it
    least = (min(same) for same in zip(*steps, strict=True))
    return [
        ("Python", 1, python),
        *((kernel, tasks, max(seconds - clock, 0)) for kernel, tasks, seconds in least),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("nets", nargs="*", metavar="NET", default=list(NETS))
    parser.add_argument("--cores", type=int, default=16)
    parser.add_argument("--kernels", action="store_true", help="also list those that idle the cores most")
    args = parser.parse_args()
    print(f"| Net | Bound on {args.cores} cores | Work, over one core's |\n|---|---|---|")
    for name in args.nets:
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:  # cuts are cached
            step, uncut = pool.starmap(measure, [(name, args.cores), (name, 1)], chunksize=1)
        idle = collections.Counter()
        work = sum(seconds for _, _, seconds in step)
        for kernel, tasks, seconds in step:
            idle[kernel, tasks] += seconds * (-(-tasks // args.cores) / tasks - 1 / args.cores)
        span, alone = work / args.cores + idle.total(), sum(seconds for _, _, seconds in uncut)
        print(f"| {name} | {work / span:.1f} | {work / alone:.2f} |", flush=True)
        for (kernel, tasks), seconds in idle.most_common(6 if args.kernels else 0):
            print(f"|   {kernel}, {tasks} tasks | {seconds / span:.0%} of the step idle | |")


if __name__ == "__main__":
    main()
