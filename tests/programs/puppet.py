"""Runs each line of its input, a JSON string, as code in this module. It answers with what that left in `_result`."""

import json
import sys
import traceback

for _line in sys.stdin if __name__ == "__main__" else ():
    try:
        exec(json.loads(_line), globals())
        print(json.dumps({"value": globals().pop("_result", None)}), flush=True)
    except Exception:
        print(json.dumps({"error": traceback.format_exc()}), flush=True)
