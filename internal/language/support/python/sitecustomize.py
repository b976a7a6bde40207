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


def shadowed(directory):
    """Reports whether a start with the directory on the path would have taken a module from it."""
    loaded = {
        name for name, module in sys.modules.items()
        if getattr(getattr(module, "__spec__", None), "has_location", False) and name != __name__
    }
    finder = sys.modules["_frozen_importlib_external"].PathFinder
    return any(finder.find_spec(name, [directory]) for name in loaded if "." not in name)


def hold(directory):
    # The request brings the job's own search path and home. Those of the start leave the directory out.
    here, home = os.environ.pop("PYTHONPATH").partition(":")[0], os.environ.get("HOME")
    at = sys.path.index(here)
    del sys.path[at]
    sys.path_importer_cache.pop(here, None)

    args, _ = receive()
    os.close(CONTROL)
    os.chdir(directory)
    sys.argv += args
    getattr(sys, "orig_argv", []).extend(args)
    if os.environ.get("HOME") != home:
        site = sys.modules["site"]
        site.USER_BASE = site.USER_SITE = None
        site.getusersitepackages()
    if os.environ.get("PYTHONPATH", "").partition(":")[0] == directory:
        sys.path.insert(at, directory)
        if shadowed(directory):
            os.execv(sys.executable, getattr(sys, "orig_argv", [sys.executable] + sys.argv))

    # The image's own module of this name is still due. Where there is none, site expects this very error.
    del sys.modules["sitecustomize"]
    import sitecustomize  # noqa: F401


if "SANDBOXD_AHEAD" in os.environ:
    hold(os.environ.pop("SANDBOXD_AHEAD"))
