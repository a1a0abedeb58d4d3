"""Real processes whose input and output are files, so that none blocks on a full pipe."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path


class _Logged:
    def _make_files(self, logs, stdin):
        self._in, self._out, self._err = (logs.with_suffix(end) for end in (".in", ".out", ".err"))
        self._in.write_bytes(stdin.encode() if isinstance(stdin, str) else stdin or b"")
        self._out.write_bytes(b"")
        self._err.write_bytes(b"")

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    @property
    def output(self):
        return self.out + self.err

    def finish(self, status=0, timeout=200):
        """Wait for the exit, and check its status unless that is None."""
        try:
            self.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"{self.args} did not end:\n{self.output[-6000:]}") from None
        assert status in (None, self.returncode), f"exit {self.returncode}:\n{self.output[-6000:]}"
        return self


class Process(_Logged, subprocess.Popen):
    """Any program, in a session of its own."""

    def __init__(self, command, logs, stdin=None, **options):
        self._make_files(logs, stdin)
        with self._in.open("rb") as feed, self._out.open("wb") as out, self._err.open("wb") as err:
            super().__init__(
                command, stdin=feed, stdout=out, stderr=err, start_new_session=True, **options
            )


class ForkedProcess(_Logged):
    """A Python script that a `ForkServer` runs, in a session of its own. Use it as a `Process`."""

    def __init__(self, server, command, logs, stdin, cwd, env):
        self._make_files(logs, stdin)
        self._status = logs.with_suffix(".status")
        self._status.unlink(missing_ok=True)
        self.args, self.returncode = command, None
        files = [self._in, self._out, self._err]
        self.pid = server.fork(command=command, cwd=cwd, env=env, files=files, status=self._status)

    def poll(self):
        if self.returncode is None:
            with suppress(FileNotFoundError, ValueError):
                self.returncode = int(self._status.read_text())
        return self.returncode

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class ForkServer:
    """Runs fork_server.py. Started by `with`."""

    def __enter__(self):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._channel = ours.makefile("rw")
            script = Path(__file__).with_name("fork_server.py")
            self._process = subprocess.Popen(
                [sys.executable, "-P", script, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return self

    def __exit__(self, *_):
        self._channel.close()
        self._process.wait()

    def fork(self, **order):
        """The id of the new process, once it has its own session."""
        print(json.dumps(order, default=os.fspath), file=self._channel, flush=True)
        answer = self._channel.readline()
        assert answer, "The fork server has ended."
        return int(answer)
