"""Shows what a program sees from inside a sandbox. `make run` runs it."""

import os
import platform
import socket

with open("/proc/self/status") as lines:
    status = dict(line.rstrip("\n").split(":\t", 1) for line in lines if ":\t" in line)

print(f"Hello from Python {platform.python_version()}, in a sandbox")
print("  directory:   ", os.getcwd())
print("  processes:   ", sum(name.isdigit() for name in os.listdir("/proc")))
print("  interfaces:  ", ", ".join(name for _, name in socket.if_nameindex()))
print("  capabilities:", int(status["CapEff"], 16) or "none")
print("  seccomp:     ", "on" if status["Seccomp"] == "2" else "off")
