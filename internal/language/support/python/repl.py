"""Runs one piece of code after another in the same namespace, and answers each with one byte: its exit code."""
import ast
import importlib
import linecache
import os
import runpy
import signal
import sys
import traceback
import types

driver = runpy.run_path(os.path.join(sys.path[0], "sitecustomize.py"))
FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
CO_COROUTINE = 0x80
loop = None


def evaluate(tree, name, mode, scope):
    global loop
    code = compile(tree, name, mode, FLAGS, dont_inherit=True)
    value = eval(code, scope)
    if not code.co_flags & CO_COROUTINE:
        return value
    if loop is None:
        import asyncio
        loop = asyncio.new_event_loop()
    task = loop.create_task(value)
    try:
        return loop.run_until_complete(task)
    finally:
        task.cancel()  # or an interrupted one would resume in a later call


def execute(source, name, scope):
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)
    tree = compile(source, name, "exec", FLAGS | ast.PyCF_ONLY_AST)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    evaluate(tree, name, "exec", scope)
    if last:
        sys.displayhook(evaluate(ast.Expression(last.value), name, "eval", scope))


def call(source, name, scope):
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            execute(source, name, scope)
        finally:
            signal.signal(signal.SIGINT, lambda *_: None)
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return (stop.code or 0) & 0xFF
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        trace = error.__traceback__
        while trace and not trace.tb_frame.f_code.co_filename.startswith("<call "):
            trace = trace.tb_next
        traceback.print_exception(type(error), error, trace)
        return 1
    return 0


def serve():
    main = types.ModuleType("__main__")
    main.__driver__ = sys.modules["__main__"]  # keeps this module alive
    sys.modules["__main__"] = main
    sys.argv[:] = [""]
    sys.path[0] = ""
    os.set_inheritable(driver["CONTROL"], False)
    pid, count = os.getpid(), 0
    while True:
        _, code = driver["receive"]()
        count += 1
        importlib.invalidate_caches()  # modules may have been written or installed since
        status = call(code.decode(errors="replace"), f"<call {count}>", main.__dict__)
        for stream in sys.stdout, sys.stderr:
            try:
                stream.flush()
            except (AttributeError, OSError, ValueError):
                pass
        if os.getpid() != pid:  # the code forked
            os._exit(status)
        os.write(driver["CONTROL"], bytes([status]))


serve()
