#!/usr/bin/env python3
"""Judges a solution: one request compiles it and runs it on each NAME.in, expecting NAME.out.

Usage: RUNBOX_API_KEY=... [SERVER=http://127.0.0.1:8099] judge.py LANGUAGE SOLUTION PROBLEM_DIR
"""

import json
import os
import sys
import urllib.error
import urllib.request
from pathlib import Path

SERVER = os.environ.get("SERVER", "http://127.0.0.1:8099")
KEY = os.environ.get("RUNBOX_API_KEY", "")


def judge(language, solution, problem):
    """Prints a verdict for each case, and returns whether all were accepted."""
    inputs = sorted(Path(problem).glob("*.in"))
    if not inputs:
        sys.exit(f"{problem} holds no *.in files")
    job = {
        "language": language,
        "code": Path(solution).read_text("utf-8"),
        # The limits hold for each case, and not for the compiler.
        "cpu_seconds": 1,
        "timeout_seconds": 10,
        "memory": "128m",
        "cases": [{"stdin": path.read_text("utf-8"), "expected_stdout": path.with_suffix(".out").read_text("utf-8")} for path in inputs],
    }
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(SERVER + "/v1/run", json.dumps(job).encode(), headers)) as answer:
        reply = json.load(answer)
    if reply["reason"] == "compile_failed":
        print("compile_failed", reply["stderr"], sep="\n")
        return False
    for path, case in zip(inputs, reply["cases"]):
        print(f"{path.stem:10} {case['verdict']:14} {case['cpu_ms']:5} ms {case['memory_peak_bytes'] >> 10:7} KiB")
    return all(case["verdict"] == "accepted" for case in reply["cases"])


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    try:
        sys.exit(0 if judge(*sys.argv[1:]) else 1)
    except urllib.error.HTTPError as refusal:
        sys.exit(f"{SERVER}: {refusal.read().decode().strip()}")
    except urllib.error.URLError as error:
        sys.exit(f"{SERVER}: {error.reason}")
