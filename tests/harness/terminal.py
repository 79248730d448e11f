"""A command in a pseudo-terminal, whose screen a terminal emulator keeps."""

import contextlib
import fcntl
import os
import pty
import struct
import termios
import threading

import pyte

from . import until

# A program brackets each picture with this mode. Between the two marks, the screen has parts of two pictures.
SYNCHRONIZED_UPDATE = 2026


class Screen(pyte.Screen):
    """`picture` is the text of the last picture that came whole."""

    picture = ""

    def reset_mode(self, *modes, **options):
        super().reset_mode(*modes, **options)
        if SYNCHRONIZED_UPDATE in modes:
            rows = ("".join(self.buffer[y][x].data for x in range(self.columns)) for y in range(self.lines))
            self.picture = "\n".join(rows)


class Terminal:
    def __init__(self, lab, *command, columns=80, rows=24, **environment):
        self.master, self.slave = pty.openpty()
        self.screen, self.output, self.lock = Screen(columns, rows), b"", threading.Lock()
        self.resize(columns, rows)
        self.settings = termios.tcgetattr(self.slave)
        self.process = lab.start(
            ["setsid", "--ctty", *command], *[self.slave] * 3, TERM="xterm-256color", **environment
        )
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        stream = pyte.ByteStream(self.screen)
        with contextlib.suppress(OSError):
            while data := os.read(self.master, 65536):
                self.output += data
                with self.lock:
                    stream.feed(data)

    def resize(self, columns, rows):
        with self.lock:
            self.screen.resize(rows, columns)
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def text(self):
        return self.screen.picture

    def wait(self, *texts, gone=None):
        """Returns the picture that has them."""

        def picture_with_texts():
            picture = self.text()
            return all(text in picture for text in texts) and not (gone and gone in picture) and picture

        try:
            return until(picture_with_texts, 30)
        except BaseException as error:
            raise AssertionError(f"{texts}, and no {gone}:\n{self.text()}") from error

    def press(self, keys, *texts, gone=None):
        os.write(self.master, keys.encode())
        self.wait(*texts, gone=gone)

    def click(self, text, *texts):
        row, line = next((at, line) for at, line in enumerate(self.wait(text).splitlines(), 1) if text in line)
        self.press("".join(f"\x1b[<0;{line.index(text) + 1};{row}{end}" for end in "Mm"), *texts)

    def is_whole(self):
        """Its settings, its own screen, its cursor and its mouse are as they were."""
        is_undone = lambda on, off: self.output.rfind(off) > self.output.rfind(on)  # noqa: E731
        pairs = [(b"?1049h", b"?1049l"), (b"?25l", b"?25h"), (b"?1000h", b"?1000l"), (b"?2026h", b"?2026l")]
        return termios.tcgetattr(self.slave) == self.settings and all(is_undone(*pair) for pair in pairs)
