"""A stdio server that misbehaves as its first argument says. Its tool `echo` returns the result that it is given."""

import json
import os
import sys
import time

MODE = sys.argv[1]
ECHO = {"name": "echo", "inputSchema": {"type": "object"}}


def say(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), end="\r\n" if MODE == "noisy" else "\n", flush=True)


def list_tools(params):
    if MODE == "endless":
        return {"tools": [], "nextCursor": "again"}
    if MODE == "listing":
        with open("listing.json") as file:
            tools = json.load(file)
        page = int(params.get("cursor", 0))
        return {"tools": tools[page : page + 2], **({"nextCursor": str(page + 2)} if page + 2 < len(tools) else {})}
    return {"tools": [ECHO]}


def call(arguments):
    if MODE == "dies":
        sys.exit("out of cheese")
    while MODE == "floods":
        sys.stdout.write("x" * 1_000_000)
    if MODE == "noisy":
        for method in ("ping", "roots/list", "sampling/createMessage"):
            say(id=method, method=method)
        return {"content": [{"type": "text", "text": "".join(sys.stdin.readline() for _ in range(3))}]}
    if MODE == "replay":
        with open("replay", "rb") as file:
            sys.stdout.buffer.write(file.read() + b"\n")
    return json.loads(arguments["result"])


with open(f"{MODE}.pid", "w") as file:
    file.write(str(os.getpid()))
while MODE == "slow" and not os.path.exists("go"):
    time.sleep(0.01)
if MODE == "noisy":
    print('Listening!\n{"level": "info"}\n{"jsonrpc": broken\n')
    sys.stderr.write("chatter\n" * 100_000)
    sys.stdout.write("\ufeff")

for request in map(json.loads, sys.stdin):
    method, params = request["method"], request.get("params", {})
    if "id" not in request:
        continue
    if MODE == "stateless" and "io.modelcontextprotocol/protocolVersion" not in params.get("_meta", {}):
        say(id=request["id"], error={"code": -32022, "message": "Unsupported", "data": {"supported": ["2026-07-28"]}})
    elif method == "server/discover":
        say(id=request["id"], result={"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}})
    elif method == "initialize":
        version = "1999-01-01" if MODE == "ancient" else "2024-11-05"
        say(id=request["id"], result={"protocolVersion": version, "capabilities": {"tools": {}}})
    else:
        say(id=request["id"], result=list_tools(params) if method == "tools/list" else call(params["arguments"]))
