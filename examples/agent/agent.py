#!/usr/bin/env python3
"""A code interpreter for an agent: one workspace and one live Python for each conversation.

Usage: RUNBOX_API_KEY=... [SERVER=http://127.0.0.1:8099] agent.py
"""

import json
import os
import sys
import urllib.error
import urllib.parse
import urllib.request
import uuid

SERVER = os.environ.get("SERVER", "http://127.0.0.1:8099")
KEY = os.environ.get("RUNBOX_API_KEY", "")


class Interpreter:
    def __init__(self, conversation):
        self.headers = {"Authorization": f"Bearer {KEY}", "X-Runbox-Identity": conversation, "Content-Type": "application/json"}

    def call(self, method, route, body=None):
        data = body and json.dumps(body).encode()
        with urllib.request.urlopen(urllib.request.Request(SERVER + route, data, self.headers, method=method)) as reply:
            return reply.read()

    def run(self, code, deps=()):
        """The tool to give a model. A failure of the code is part of the text, so that the model can mend it."""
        reply = json.loads(self.call("POST", "/v1/run", {"language": "python", "repl": "main", "code": code, "deps": deps}))
        parts = [reply["stdout"], reply["stderr"], reply.get("message")]
        if reply.get("repl", {}).get("state_lost"):
            parts.append(f"[variables and imports were lost: {reply['repl']['lost_reason']}]")
        parts += [f"[saved {file['path']}]" for file in reply["files"]]
        return "\n".join(part.rstrip() for part in parts if part) or "[no output]"

    def download(self, path):
        return self.call("GET", "/v1/path?" + urllib.parse.urlencode({"path": path}))

    def close(self):
        self.call("DELETE", "/v1/workspace")


def main():
    interpreter = Interpreter(f"chat-{uuid.uuid4()}")
    try:
        # A model would write these, each after reading the answer to the one before.
        for code in [
            "sales = {'Oslo': 7, 'Lima': 11, 'Pune': 2}",
            "sales['Rome']",
            "max(sales, key=sales.get)",
            "with open('out/total.txt', 'w') as file: print(sum(sales.values()), file=file)",
        ]:
            print(f">>> {code}\n{interpreter.run(code)}")
        print("total.txt holds", interpreter.download("out/total.txt").decode().strip())
    finally:
        interpreter.close()


if __name__ == "__main__":
    try:
        main()
    except urllib.error.HTTPError as refusal:
        sys.exit(f"{SERVER}: {refusal.read().decode().strip()}")
    except urllib.error.URLError as error:
        sys.exit(f"{SERVER}: {error.reason}")
