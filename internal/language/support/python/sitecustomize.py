"""The Python driver. The site module imports it by this name, before the main file is opened."""
import os
import sys

CONTROL = 3


def read(size):
    data = bytearray()
    while len(data) < size:
        chunk = os.read(CONTROL, min(size - len(data), 1 << 16))
        if not chunk:
            os._exit(0)
        data += chunk
    return bytes(data)


def receive():
    """Waits for a request, sets its variables, and returns its arguments and its code."""
    argc, envc, rest = read(int(read(10))).split(b"\0", 2)
    *fields, code = rest.split(b"\0", int(argc) + int(envc))
    for variable in fields[int(argc):]:
        name, _, value = variable.partition(b"=")
        os.environb[name] = value
    return [os.fsdecode(arg) for arg in fields[:int(argc)]], code


def hold():
    here, _, others = os.environ["PYTHONPATH"].partition(":")
    if others:
        os.environ["PYTHONPATH"] = others
    else:
        del os.environ["PYTHONPATH"]
    sys.path.remove(here)
    sys.path_importer_cache.pop(here, None)

    args, _ = receive()
    os.close(CONTROL)
    sys.argv += args
    getattr(sys, "orig_argv", []).extend(args)

    # The image's own module of this name is still due. Where there is none, site expects this very error.
    del sys.modules["sitecustomize"]
    import sitecustomize  # noqa: F401


if os.environ.pop("SANDBOXD_AHEAD", None):
    hold()
