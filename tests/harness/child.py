"""A child process whose output a test can read partly by line, and then as a whole."""

import subprocess
import threading
from concurrent.futures import Future, wait
from contextlib import suppress


class Child(subprocess.Popen):
    def communicate(self, input=None, timeout=None):
        """Popen's own method bypasses the streams' buffers, and so loses the lines that `readline()` has read ahead."""
        outputs = [stream and _read_in_thread(stream) for stream in (self.stdout, self.stderr)]
        if self.stdin and not self.stdin.closed:
            with suppress(BrokenPipeError), self.stdin:
                self.stdin.write(input or "")
        self.wait(timeout)
        if wait(filter(None, outputs), timeout).not_done:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return tuple(output and output.result() for output in outputs)


def _read_in_thread(stream):
    text = Future()

    def read():
        try:
            with stream:
                text.set_result(stream.read())
        except ValueError as error:
            text.set_exception(error)

    # A grandchild that keeps the pipe open must not keep pytest from exiting.
    threading.Thread(target=read, daemon=True).start()
    return text
