"""A program that evaluates the lines that a test sends it, and the test's handle on it."""

import ast
import importlib
import os
import select
import signal
import subprocess
import sys
import tempfile

PATIENCE = 120  # seconds; only a hang takes so long
OFFLINE = [sys.executable, "-m", "crosslane", "offline", "--"]


class Remote:
    """Imports a module of this folder, and then takes expressions in its names."""

    def __init__(self, module, *arguments, prefix=(), env=None):
        self._errors = tempfile.TemporaryFile("a+")  # noqa: SIM115
        command = [*prefix, sys.executable, "-X", "faulthandler", __file__, module, *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self.process = subprocess.Popen(command, env=env, bufsize=0, **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process, self._errors:
            self.process.kill()
            print(self.errors)  # pytest shows it if the test failed

    def __call__(self, expression):
        self.send(expression)
        return self.answer()

    def send(self, expression):
        self._asked = expression
        self.process.stdin.write(f"{expression}\n".encode())

    def answers_within(self, seconds):
        return bool(select.select([self.process.stdout], [], [], seconds)[0])

    def answer(self):
        if not self.answers_within(PATIENCE):
            self.process.send_signal(signal.SIGABRT)  # faulthandler says where each thread is
            self.process.wait(PATIENCE)
        line = self.process.stdout.readline()
        assert line, f"{self._asked} ended with {self.process.wait(PATIENCE)}:\n{self.errors}"
        return ast.literal_eval(line.decode())

    def finish(self):
        """Let it exit by itself, and return all that it said on standard error."""
        self.process.stdin.close()
        assert self.process.wait(PATIENCE) == 0, self.errors
        return self.errors

    @property
    def errors(self):
        self._errors.seek(0)
        return self._errors.read()


def under_a_hold(holder, guest, expression):
    """Whether `guest` answered while the gate was up, and its answer."""
    for _ in range(5):
        holder("hold()")
        guest.send(expression)
        got_through = guest.answers_within(0.3)
        stayed_up, answer = holder("release()"), guest.answer()
        if stayed_up or not got_through:
            break
    return got_through, answer


def _serve():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # so that a library's chatter is not taken for an answer
    del sys.argv[0]
    names = vars(importlib.import_module(sys.argv[0]))
    for line in sys.stdin:
        print(repr(eval(line, names)), file=answers)


if __name__ == "__main__":
    _serve()
