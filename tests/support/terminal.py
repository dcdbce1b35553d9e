"""Runs the `threadledger` command in a pseudo-terminal."""

import contextlib
import os
import pty
import re
import subprocess
import termios

from tests.support.server import COMMAND, build_environment

_STYLE = re.compile(r"\x1b\[[\d;]*m")


def run_in_terminal(columns, *arguments, input_text="", env=None):
    """Return the exit code, and standard output without colour codes."""
    master_fd, terminal_fd = pty.openpty()
    termios.tcsetwinsize(terminal_fd, (50, columns))
    env = build_environment(TERM="xterm-256color", COLUMNS=str(columns), **env or {})
    command = [*COMMAND, *map(str, arguments)]
    with subprocess.Popen(
        command, stdin=terminal_fd, stdout=terminal_fd, stderr=subprocess.DEVNULL, env=env
    ) as process:
        os.close(terminal_fd)
        os.write(master_fd, input_text.encode())
        output = b""
        with contextlib.suppress(OSError):  # Linux raises it when the other end is closed
            while chunk := os.read(master_fd, 65536):
                output += chunk
    os.close(master_fd)
    return process.returncode, _STYLE.sub("", output.decode()).replace("\r\n", "\n")
