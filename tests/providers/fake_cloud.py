"""The three programs of a `command` provider, for a cloud that is a folder.

Its launch is not idempotent and its terminate checks no tag, so tests see what gim adds.
"""

import json
import os
import sys
from pathlib import Path

request = json.load(sys.stdin)
folder = Path(request["options"]["folder"])
match sys.argv[1]:
    case "launch":
        draft = folder / os.urandom(8).hex()
        draft.write_text(json.dumps({"id": draft.name, **request}))
        draft.rename(draft.with_suffix(".json"))
        print(json.dumps({"id": draft.name}))
    case "list":
        machines = [json.loads(path.read_text()) for path in folder.glob("*.json")]
        print(json.dumps({"machines": machines}))
    case "terminate":
        (folder / f"{request['id']}.json").unlink()
