"""Python programs in real processes of their own, which start at once.

A new interpreter spends about ten seconds on importing torch and TRL. These processes are forked from a server that has
done that once. The server does not import `trl_shaping`, so a program may take it from a wheel.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

from torch.multiprocessing import ProcessExitedException, ProcessRaisedException, start_processes

from .overhead import skip_repeated_work

_SLOW_IMPORTS = "trl.trainer.grpo_trainer trl.trainer.sft_trainer deepspeed matplotlib.figure openai openpyxl pytest"
multiprocessing.set_forkserver_preload(_SLOW_IMPORTS.split())


def run_forked(arguments, cwd, environments):
    """Runs `python ARGUMENTS` in each environment at once, and gives the output. If one fails, so does the test."""
    with tempfile.NamedTemporaryFile("r", errors="replace") as output:
        task = (list(map(str, arguments)), cwd, environments, output.name)
        try:
            start_processes(_run_program, task, nprocs=len(environments), start_method="forkserver")
        except (ProcessExitedException, ProcessRaisedException) as error:
            raise AssertionError(f"{output.read()[-6000:]}\n{error}") from None
        return output.read()


def _run_program(index, arguments, cwd, environments, output):
    skip_repeated_work()
    multiprocessing.set_start_method(None, force=True)  # The program would otherwise inherit ours.
    os.environ.clear()
    os.environ.update(environments[index])
    os.chdir(cwd)
    with Path(output).open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.path[:0] = [str(cwd), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
