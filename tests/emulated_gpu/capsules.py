"""Puts Python functions in the place of CuPy's calls to the CUDA runtime and driver.

CuPy's compiled modules reach those calls through Cython's table of capsules, which each reads as it is imported.
So the table must be changed before `cupy` is. A capsule holds a C function, and a small one is generated for each call.
"""

import ctypes
import itertools

from cupy_backends.cuda.api import driver, runtime

from tests.emulated_gpu import builds

PREAMBLE = """
#include <stddef.h>
#include <stdint.h>
struct PyObject;
extern "C" {
PyObject* PyObject_CallFunction(PyObject*, const char*, ...);
PyObject* PyList_GetItem(PyObject*, long);
long long PyLong_AsLongLong(PyObject*);
void Py_DecRef(PyObject*);
PyObject* functions;
}
"""


def _forwarder(index, signature):
    """A C function with a capsule's signature, which calls `functions[index]`. Optional arguments are left out."""
    result, _, parameters = signature.removesuffix(")").partition("(")
    required = itertools.takewhile(lambda text: "skip_dispatch" not in text, parameters.split(","))
    types = [text.strip() for text in required if text != "void"]
    declared = ", ".join(f"{kind} a{n}" for n, kind in enumerate(types))
    passed = "".join(f", a{n}" if "*" in kind else f", (long long)a{n}" for n, kind in enumerate(types))
    formats = "".join("O" if "*" in kind else "L" for kind in types)
    call = f'PyObject_CallFunction(PyList_GetItem(functions, {index}), "({formats})"{passed})'
    if "*" in result:
        return f'extern "C" PyObject* f{index}({declared}) {{ return {call}; }}'
    failure = 0 if "intptr_t" in result else -1  # The values by which CuPy's declarations signal an error.
    return f"""extern "C" {result} f{index}({declared}) {{
      PyObject* boxed = {call};
      if (!boxed) return {failure};
      const long long value = PyLong_AsLongLong(boxed);
      Py_DecRef(boxed);
      return value;
    }}"""


def redirect(calls):
    """`calls` maps CuPy's names to functions. A call that it lacks still goes to CUDA, and fails for want of a GPU."""
    python = ctypes.pythonapi
    python.PyCapsule_GetName.restype = ctypes.c_char_p
    python.PyCapsule_GetName.argtypes = [ctypes.py_object]
    python.PyCapsule_SetPointer.argtypes = [ctypes.py_object, ctypes.c_void_p]
    modules = [runtime if name in runtime.__pyx_capi__ else driver for name in calls]
    capsules = [module.__pyx_capi__[name] for module, name in zip(modules, calls, strict=True)]
    signatures = [python.PyCapsule_GetName(capsule).decode() for capsule in capsules]
    forwarders = builds.load(builds.build(PREAMBLE + "\n".join(map(_forwarder, itertools.count(), signatures))))

    functions = list(calls.values())
    python.Py_IncRef(ctypes.py_object(functions))
    ctypes.c_void_p.in_dll(forwarders, "functions").value = id(functions)
    for index, (module, capsule, name) in enumerate(zip(modules, capsules, calls, strict=True)):
        python.PyCapsule_SetPointer(capsule, ctypes.cast(forwarders[f"f{index}"], ctypes.c_void_p))
        setattr(module, name, calls[name])
