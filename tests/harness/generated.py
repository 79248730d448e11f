"""Seeded programs that keep memory in many ways. A program needs some of that memory, and has no use for the rest."""

from typing import NamedTuple

PRELUDE = """
import asyncio, atexit, collections, concurrent.futures, functools, gc, logging.handlers, queue, random, signal, sqlite3
import threading, traceback, types, weakref, numpy
gc.disable()
spare_references, trace = [], []
def array(value): return numpy.full(2**18, float(value))
def spare():
    made = array(-1); spare_references.append(weakref.ref(made)); return made
def spare_count(): return sum(reference() is not None for reference in spare_references)
def fail(step):
    scratch = spare()
    raise ValueError(f"step {step}")
def text(error): return [str(error), [frame.name for frame in traceback.extract_tb(error.__traceback__)]]
"""


class Piece(NamedTuple):
    """`@` stands for a name of the piece's own. What `spare()` makes, a safe action can free."""

    setup: str
    step: str
    result: str


PIECES = {
    "indexed list": Piece("@ = [array(n) for n in range(4)]; @log = []", "@log.append(@[step % 4][0])", "@log"),
    "cache with an order": Piece(
        "@, @order = {}, collections.deque()",
        "len(@) > 2 and @.pop(@order.popleft()); @[step] = array(step); @order.append(step)",
        "[one[0] for one in @.values()]",
    ),
    "parallel lists": Piece("@, @names = [], []", "@.append(array(step)); @names.append(step)", "[*zip(@names, map(sum, @))]"),
    "replay buffer": Piece(
        "@, @dice = collections.deque([array(0)], 5), random.Random(0)",
        "@.append(array(step)); trace.append(@dice.choice(@)[0])",
        "len(@)",
    ),
    "moving average": Piece("@ = {}", "@['w'] = 0.9 * @.get('w', array(0)) + step", "@['w'][0]"),
    "queue": Piece("@ = queue.Queue()", "@.put(array(step))", "[@.get_nowait()[0] for _ in range(@.unfinished_tasks)]"),
    "computed attribute": Piece("@ = types.SimpleNamespace(a0=array(1), a1=array(2))", "trace.append(getattr(@, f'a{step % 2}')[0])", "0"),
    "class attribute": Piece("class @:\n  seen = []\n  def add(self, n): self.seen.append(array(n))", "@().add(step)", "len(@.seen)"),
    "closure": Piece("def @make(total):\n  def add(n): total[:] += n; return total[0]\n  return add\n@ = @make(array(0))", "@(step)", "@(0)"),
    "counted cache": Piece("@functools.cache\ndef @(n): trace.append('load'); return array(n)", "@(step % 2)", "@.cache_info().misses"),
    "signal handler": Piece("@ = array(7)\ndef @save(*_): trace.append(@[0])\nsignal.signal(signal.SIGUSR1, @save)", "0", "signal.raise_signal(signal.SIGUSR1)"),
    "name in a string": Piece("@ = array(3)", "0", "globals()['@'][0]"),
    "generator with an error": Piece(
        "def @run(total):\n  while True:\n    try: 1 / 0\n    except ZeroDivisionError as error: @errors.append(error)\n    total += 1; yield total[0]\n@errors = []; @ = @run(array(0))",
        "next(@)",
        "next(@)",
    ),
    "view": Piece("@ = numpy.arange(2.0**21)[:4]", "trace.append(@[step % 4])", "list(@)"),
    "graph": Piece("import torch; @ = torch.ones(1, requires_grad=True).expand(2**21).exp().mean()", "trace.append(@.item())", "@.item()"),
    "database in a cycle": Piece(
        "class @:\n  def __init__(self): self.me, self.data, self.db = self, array(0), sqlite3.connect(':memory:')\n  def __del__(self): self.db.execute('select 1'); @closed.append(1)\n@closed = []",
        "@()",
        "(gc.collect(), len(@closed))[1]",
    ),
    "stored errors": Piece("@ = []\ndef @try(n):\n  try: fail(n)\n  except ValueError as error: @.append(error)", "@try(step)", "[*map(text, @)]"),
    "futures": Piece(
        "@ = []\ndef @submit(n):\n  with concurrent.futures.ThreadPoolExecutor() as pool: @.append(pool.submit(fail, n))",
        "@submit(step)",
        "[text(job.exception()) for job in @]",
    ),
    "log records": Piece(
        "@ = logging.handlers.BufferingHandler(99); @log = logging.Logger('@'); @log.addHandler(@)\ndef @try(n):\n  try: fail(n)\n  except ValueError: @log.exception('failed')",
        "@try(step)",
        "[text(record.exc_info[1]) for record in @.buffer]",
    ),
    "garbage": Piece("def @(): cycle = [spare()]; cycle.append(cycle)", "@()", "0"),
}  # fmt: skip
# Cells that leave something behind only in a notebook.
LEFTOVERS = ["spare()", "fail(0)", "shown = [spare()]\nshown.copy()", "del shown"]


class Program:
    def __init__(self, dice):
        self.names = dice.sample(sorted(PIECES), dice.randint(4, 9))
        own = lambda text, at: text.replace("@functools", "\0").replace("@", f"x{at}_").replace("\0", "@functools")  # noqa: E731
        pieces = [Piece(*(own(text, at) for text in PIECES[name])) for at, name in enumerate(self.names)]
        self.setup = PRELUDE + "\n".join(piece.setup for piece in pieces) + "\npass"
        self.step = "; ".join(piece.step for piece in pieces)
        self.result = f"repr([{', '.join(piece.result for piece in pieces)}, trace])"
        self.pause_at = dice.randint(2, 5)

    def steps(self, start, end):
        return f"for step in range({start}, {end}): {self.step}\npass"

    def script(self, dice):
        """It prints PAUSE, and waits for the file `go`. It runs the code in that, and prints how much is spare, and its result."""
        wait = dice.choice(["while not os.path.exists('go'): sum(range(999))", "sys.stdin.readline()"])
        pause = f"def pause():\n  print('PAUSE', flush=True)\n  {wait}\n  exec(open('go').read(), globals()); print(spare_count())"
        loop = f"for step in range(8):\n    step == {self.pause_at} and pause(); {self.step}"
        main = dice.choice([loop, f"def main():\n  {loop}\nmain()"])
        return f"import os, sys{self.setup}\n{pause}\n{main}\nprint({self.result})\n"
