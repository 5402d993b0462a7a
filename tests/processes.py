import os
import random
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from trl_shaping.cli import main

from .forks import run_forked

ROOT = Path(__file__).parent.parent
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}


def run(*command, cwd=ROOT, env=None, timeout=600):
    """The command's output. If it fails, so does the test, with that output."""
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout


def error_of(arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 2
    return capsys.readouterr().err


def free_port():
    """Below the range that the system hands out, where another test's connection could take it before it is used."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", random.SystemRandom().randrange(10_000, 30_000)))
            return probe.getsockname()[1]


def python(*arguments, cwd=ROOT, env=None):
    """The output of `python ARGUMENTS`, where those are a script or `-m` and a module."""
    return run_forked(arguments, cwd, [os.environ | (env or {})])


def on_ranks(count, *arguments, cwd=ROOT, env=None):
    """The same on several ranks, with the variables that torchrun would set. With `use_cpu` they talk over gloo."""
    shared = os.environ | ON_LOOPBACK | (env or {})
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    environments = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
    return run_forked(arguments, cwd, environments)


def launch(ranks, *arguments, cwd=ROOT, env=None):
    """Runs the real `accelerate launch`, for tests of what the launcher sets up. It is slow to start."""
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", ranks]
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    return run(*launcher, *address, *arguments, cwd=cwd, env=ON_LOOPBACK | (env or {}))


@contextmanager
def serving_with_vllm(model, *flags, env=None, module="vllm.entrypoints.cli.main"):
    """The URL of a real `vllm serve` on loopback, started as TRL asks."""
    port = free_port()
    command = [sys.executable, "-m", module, "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--logprobs-mode", "processed_logprobs", *flags]
    with subprocess.Popen(command, env=os.environ | {"VLLM_SERVER_DEV_MODE": "1"} | (env or {})) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, "vllm serve stopped"
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()
