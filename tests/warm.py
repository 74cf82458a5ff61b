"""A shell in which `python` and `olympus-obs` start at once, for the commands of the docs.

Each is a small client of a server that has imported torch. The server forks, and the child takes
the client's arguments, folder, environment and streams. So do the trials of a sweep.
"""

import atexit
import contextlib
import functools
import json
import os
import runpy
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

CLIENT = [sys.executable, "-I", "-S", __file__, "client"]


@functools.cache
def _address():
    from tests.support import ENVIRONMENT

    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    with socket.create_server(address := f"{folder}/server", family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [sys.executable, "-P", "-u", __file__, "server", str(listener.fileno())],
            env=ENVIRONMENT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,  # Its children keep Python's streams, which must not seek.
            stderr=subprocess.STDOUT,
            pass_fds=[listener.fileno()],
        )
    atexit.register(server.communicate)
    return address


def warm_python():
    return [*CLIENT, _address()]


def shell(commands, cwd):
    """The status of bash on these `commands`, and all that they wrote."""
    from tests.support import ENVIRONMENT

    script = f"""set -e
        python() {{ {shlex.join(warm_python())} "$@"; }}
        olympus-obs() {{ python -m olympus_obs "$@"; }}
        {commands}"""
    done = subprocess.run(
        ["bash", "-c", script],
        cwd=cwd,
        env=ENVIRONMENT,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    return done.returncode, done.stdout


def client(address, *arguments):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode() + b"\n")
        signal.signal(signal.SIGTERM, lambda *_: server.send(b"."))
        sys.exit(server.recv(1)[0])


def server(descriptor):
    import gc
    import select

    import matplotlib.figure  # noqa: F401
    import sklearn.datasets  # noqa: F401
    import torch._dynamo  # noqa: F401

    import olympus_obs.cli.main
    import olympus_obs.runner.launch
    import olympus_obs.runner.session
    from olympus_obs.sweep import trial

    for name in olympus_obs.__all__:
        getattr(olympus_obs, name)

    listener = socket.socket(fileno=int(descriptor))
    trial.PROGRAM[:] = [*CLIENT, listener.getsockname(), "-m", "olympus_obs"]
    gc.freeze()  # Or each child would go through all of that, and so copy it, to collect garbage.
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if not os.fork():
                serve(connection)
                os._exit(0)


def serve(connection):
    """The child gets the client's SIGTERM, and dies with the client."""
    import multiprocessing.connection

    streams = socket.recv_fds(connection, 1, 3)[1]
    request = json.loads(connection.makefile().readline())
    child = multiprocessing.get_context("fork").Process(target=run, args=[streams, *request])
    child.start()
    while child.sentinel not in multiprocessing.connection.wait([connection, child.sentinel]):
        os.kill(child.pid, signal.SIGTERM if connection.recv(1) else signal.SIGKILL)
    child.join()
    with contextlib.suppress(BrokenPipeError):
        connection.send(bytes([child.exitcode if child.exitcode >= 0 else 128 - child.exitcode]))


def run(streams, arguments, folder, environment):
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
    os.chdir(folder)
    os.environ.update(environment)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, folder)
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).absolute().parent))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    {"client": client, "server": server}[sys.argv[1]](*sys.argv[2:])
