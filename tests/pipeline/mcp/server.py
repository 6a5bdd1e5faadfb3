"""A server of the 2025-11-25 revision that misbehaves on request. It starts fast, with no SDK.

It lists the tools in the JSON file that is its argument, two to a page.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

writing = threading.Lock()


def text(value):
    return {"content": [{"type": "text", "text": str(value)}]}


def call(name, args):
    match args.get("do"):
        case "die":
            os._exit(1)
        case "wait":
            while not Path(args["for"]).exists():
                time.sleep(0.01)
        case "answer":
            return args["with"]
        case "env":
            return text(json.dumps(dict(os.environ)))
        case "spawn":
            return text(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid)
        case "linger":
            threading.Thread(target=time.sleep, args=[60], daemon=False).start()
        case "name":
            return text(name)
    return text(os.getpid())


def answer(method, params):
    if method == "initialize":
        info = {"name": "test", "version": "1"}
        return {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": info}
    if method == "tools/list":
        tools, start = json.loads(Path(sys.argv[1]).read_text()), int(params.get("cursor", 0))
        more = {"nextCursor": str(start + 2)} if tools[start + 2 :] else {}
        return {"tools": tools[start : start + 2], **more}
    return call(params["name"], params["arguments"]) if method == "tools/call" else None


def serve(request):
    result = answer(request["method"], request.get("params") or {})
    body = {"error": {"code": -32601, "message": "No."}} if result is None else {"result": result}
    with writing:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for line in sys.stdin:
        if "id" in (request := json.loads(line)):
            threading.Thread(target=serve, args=[request], daemon=True).start()
