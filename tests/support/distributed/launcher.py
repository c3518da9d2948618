"""Start torchrun jobs on this machine's loopback interface, with gloo.

Importing torch and a trainer costs far more than a small job. So one process imports them, and
forks a torchrun for each job, which forks the ranks:

    python -m support.distributed.launcher MODULE FOLDER PROCESSES:FUNCTION ...

Each rank calls `MODULE.FUNCTION(FOLDER)`, and what it returns is kept as JSON. A function written
as `OTHER.FUNCTION` is from a module beside that one.
"""

import contextlib
import gc
import importlib
import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

TESTS = Path(__file__).parents[2]
ENVIRONMENT = {
    "ACCELERATE_USE_CPU": "true",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}


def environment():
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TESTS)]))
    return {**os.environ, **ENVIRONMENT, "PYTHONPATH": path}


def options(processes, folder):
    return [
        *(
            f"--nproc-per-node={processes}",
            f"--log-dir={folder}/torchrun",
            "--local-addr=127.0.0.1",
        ),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--monitor-interval=0.05"),
    ]


def python(*args, timeout=280, **variables):
    """Run Python to its end, which must be a success, and return what it printed."""
    command = [sys.executable, *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment() | variables, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()
            output = f"{process.communicate()[0]}\nIt hung."
    assert process.returncode == 0, output[-8000:]
    return output


def run_forked(processes, folder, *script):
    """Be the torchrun of a script, and fork its ranks from this process."""
    from torch.distributed import run

    # torchrun's store looks up the name of each rank that connects. A rank forked just then would
    # find the resolver's lock taken for good, so none starts before all are forked.
    agent, forked = os.getpid(), multiprocessing.get_context("fork").Barrier(int(processes))
    os.register_at_fork(after_in_child=lambda: os.getppid() == agent and forked.wait())
    run.main([*options(processes, folder), "--start-method=fork", "--run-path", *map(str, script)])


def torchrun(processes, folder, *script):
    """Run a training script on forked ranks, which share what an optimizer imports."""
    imports = f"import gc, sys, torch._dynamo, {__name__} as it; gc.freeze()"
    return python("-c", f"{imports}; it.run_forked(*sys.argv[1:])", processes, folder, *script)


def launch(module, folder, specs, *jobs):
    """Run jobs in turn, and return for each what its ranks returned."""
    (folder / "specs.json").write_text(json.dumps(specs))
    python(
        "-m",
        "support.distributed.launcher",
        module,
        folder,
        *jobs,
        FEEDLINE_CACHE=f"{folder}/cache",
    )
    return [_results(folder, job) for job in jobs]


def specs_in(folder):
    return json.loads((folder / "specs.json").read_text())


def _results(folder, job):
    processes, name = job.split(":")
    name = name.rpartition(".")[2]
    paths = (Path(folder, f"{name}-{rank}-of-{processes}.json") for rank in range(int(processes)))
    return [json.loads(path.read_text()) for path in paths]


class Job:
    """A torchrun, forked from this process, in a process group of its own."""

    def __init__(self, module, function, folder, processes):
        importlib.import_module("torch.distributed.run")  # Once, and not in every job.
        # The pipe reads as closed once the launcher and every rank have gone.
        self._alive, held = os.pipe()
        sys.stdout.flush()
        gc.freeze()  # Trainers collect garbage often, and would walk all that was imported.
        self.pid, self._status = os.fork(), None
        if self.pid == 0:
            try:
                os.setpgid(0, 0)
                run_forked(processes, folder, __file__, "--rank", module, function, folder)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        with contextlib.suppress(OSError):
            os.setpgid(self.pid, self.pid)
        os.close(held)

    def running(self):
        if self._status is None and (found := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._status = found[1]
        return self._status is None

    def wait(self):
        """Return the launcher's exit code, or minus the signal that ended it."""
        if self._status is None:
            self._status = os.waitpid(self.pid, 0)[1]
        os.read(self._alive, 1)
        return os.waitstatus_to_exitcode(self._status)

    def kill(self):
        if self.running():
            os.killpg(self.pid, signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
        self.wait()
        os.close(self._alive)


def _rank(module, function, folder):
    name = f"{function}-{os.environ['RANK']}-of-{os.environ['WORLD_SIZE']}.json"
    returned = getattr(importlib.import_module(module), function)(Path(folder))
    Path(folder, name).write_text(json.dumps(returned))
    import torch.distributed as dist

    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def _warm_up(folder):
    """Load the stages and their compiled kernels once, and not in every rank."""
    import feedline

    for spec in specs_in(Path(folder)).values():
        with feedline.load(spec, ["runner.workers=0"]) as loader:
            list(itertools.islice(loader, 2))


def _run(module, folder, *jobs):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    importlib.import_module(module)
    _warm_up(folder)
    for each in jobs:
        processes, function = each.split(":")
        other, _, function = function.rpartition(".")
        found = f"{module.rpartition('.')[0]}.{other}" if other else module
        with Job(found, function, folder, int(processes)) as job:
            if job.wait():
                sys.exit(f"{each} failed")


if __name__ == "__main__":
    _rank(*sys.argv[2:]) if sys.argv[1] == "--rank" else _run(*sys.argv[1:])
