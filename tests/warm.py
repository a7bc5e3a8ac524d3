"""An interpreter that starts with torch already imported, because importing it is most of a run.

`serve` imports torch once and forks for each client. The client is a real executable that stands
in for `python`, so the check, torchrun and the script all run as they otherwise would. It passes on
the signals that ask a process to stop, and ends as the script does.
"""

import contextlib
import json
import os
import runpy
import socket
import subprocess
import sys
import threading
from importlib.machinery import PathFinder

CLIENT = """#!{python} -IS
import json, os, signal, socket, sys
with socket.socket(socket.AF_UNIX) as link:
    link.connect({address!r})
    socket.send_fds(link, [b"."], [0, 1, 2])
    link.sendall(json.dumps([sys.argv[1:], dict(os.environ), os.getcwd()]).encode() + b"\\n")
    stops = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGALRM)
    answers = link.makefile()
    answers.readline()  # The request has been read.
    for number in stops:
        signal.signal(number, lambda number, _: link.send(bytes([number])))
    status = int(answers.readline())
    for number in stops:
        signal.signal(number, signal.SIG_DFL)
sys.exit(status) if status >= 0 else os.kill(os.getpid(), -status)
"""


@contextlib.contextmanager
def warm_python(folder):
    address, client = str(folder / "socket"), folder / "python"
    client.write_text(CLIENT.format(python=sys.executable, address=address))
    client.chmod(0o755)
    command = [sys.executable, "-P", __file__, address]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline() == b"ready\n"
            yield str(client)
        finally:
            server.kill()


def serve(address):
    """Returns only in a forked process, with the request that it is to carry out."""
    import gc
    import signal

    import torch._dynamo
    import torch.distributed.checkpoint
    import torch.distributed.run
    import torch.utils.tensorboard  # noqa: F401

    gc.freeze()
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print("ready", flush=True)
    while True:
        link, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return supervise(link)
        link.close()


def supervise(link):
    """Report the script's status to the client, and end the script if the client ends."""
    for number, descriptor in enumerate(socket.recv_fds(link, 1, 3)[1]):
        os.dup2(descriptor, number)
    request = json.loads(link.makefile().readline())
    link.sendall(b"started\n")
    child = os.fork()
    if child == 0:
        link.close()
        return request

    def end_with_client():
        with contextlib.suppress(OSError):
            while number := link.recv(1):
                os.kill(child, number[0])
        os.kill(child, 9)

    threading.Thread(target=end_with_client, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with contextlib.suppress(OSError):
        link.sendall(b"%d\n" % status)
    os._exit(0)


def become(argv, environment, cwd):
    import atexit
    import tempfile

    # Registered first, so it runs last: tearing torch down takes longer than the training.
    atexit.register(lambda: finished and os._exit(0))
    atexit.register(sys.stdout.flush)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    tempfile.tempdir = None
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    finished = False
    runpy.run_path(PathFinder.find_spec("sitecustomize").origin)
    if argv[0] == "-u":
        del argv[0]
    if argv[0] == "-m":
        sys.argv, sys.path[:0] = argv[1:], [cwd]
        runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[:0] = argv, [os.path.dirname(os.path.abspath(argv[0]))]
        runpy.run_path(os.path.abspath(argv[0]), run_name="__main__")
    finished = True


if __name__ == "__main__":
    become(*serve(sys.argv[1]))
