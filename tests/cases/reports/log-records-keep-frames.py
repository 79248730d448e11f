"""A buffering log handler keeps records whose exc_info pins the failed calls' variables.

holder: exc_info
keeps: logging.getLogger("jobs").handlers[0].flush() is None and written.getvalue().count("job failed") == 4
cure: reclaim
"""
# %%
import io, logging, logging.handlers, torch
written = io.StringIO()
logging.getLogger("jobs").addHandler(logging.handlers.MemoryHandler(1000, logging.CRITICAL, logging.StreamHandler(written)))
logging.getLogger("jobs").propagate = False
def score(n):
    scratch = torch.ones(2**24, device=DEVICE)
    raise ValueError(f"bad input {n}")
def serve(n):
    try: score(n)
    except ValueError: logging.getLogger("jobs").exception("job failed")
# %%
for n in range(4): serve(n)
# %% remedy
logging.getLogger("jobs").handlers[0].flush()
