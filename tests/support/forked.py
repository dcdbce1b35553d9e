"""Runs a module, such as `threadledger`, in a process forked after the slow imports."""

import multiprocessing
import os
import runpy
import sys

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preloaded"])


def _run_module(module, arguments, env, outputs):
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__")


class ForkedProcess:
    """`python -m MODULE`, with as much of `subprocess.Popen` as the tests use."""

    def __init__(self, module, arguments, env, outputs=()):
        """`outputs` are the files for standard output and standard error."""
        self._process = _context.Process(target=_run_module, args=(module, arguments, env, outputs), daemon=True)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.poll() is not None, f"process {self.pid} did not exit within timeout={timeout} s"
        return self.poll()

    def send_signal(self, signal_number):
        if self.poll() is None:
            os.kill(self.pid, signal_number)
