// The Python module. It takes raw addresses, which its callers have checked; _dense.pyi names the arguments.
#include <Python.h>

#include <cstring>
#include <new>
#include <stdexcept>
#include <string>

#include "attention.h"

namespace dspark {
namespace {

// Converters for PyArg_ParseTuple's "O&".

int address(PyObject* number, void* target) {
    void* pointer = PyLong_AsVoidPtr(number);
    std::memcpy(target, &pointer, sizeof pointer);
    return !PyErr_Occurred();
}

int ring_of(PyObject* fields, void* target) {
    Ring& ring = *static_cast<Ring*>(target);
    return PyArg_ParseTuple(fields, "O&O&O&LLLLpf", address, &ring.cells, address, &ring.key_gain, address,
                            &ring.frequencies, &ring.slots, &ring.window, &ring.kv_heads, &ring.head_size,
                            &ring.bf16, &ring.key_eps);
}

template <class Operation>
PyObject* run_without_gil(const Operation& operation) {
    PyObject* error_type = nullptr;
    std::string message;
    PyThreadState* state = PyEval_SaveThread();
    try {
        operation();
    } catch (const std::bad_alloc&) {
        error_type = PyExc_MemoryError;
    } catch (const std::exception& error) {
        error_type = PyExc_ValueError, message = error.what();
    }
    PyEval_RestoreThread(state);
    if (error_type) return PyErr_Format(error_type, "%s", message.c_str());
    return Py_NewRef(Py_None);  // newer headers' Py_RETURN_NONE skips the count that Python 3.11 needs
}

PyObject* call_store_keys_and_values(PyObject*, PyObject* arguments) {
    Ring ring;
    const float* kv;
    const int64_t *slots, *positions;
    long long rows;
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&L", ring_of, &ring, address, &kv, address, &slots, address,
                          &positions, &rows))
        return nullptr;
    return run_without_gil([&] { store_keys_and_values(ring, kv, slots, positions, rows); });
}

PyObject* call_attend(PyObject*, PyObject* arguments) {
    int tier;
    Team team;
    Ring ring;
    Attention c;
    if (!PyArg_ParseTuple(arguments, "(iiO&)O&O&O&O&O&O&O&O&O&LLLLfp", &tier, &team.threads, address,
                          &team.openmp, ring_of, &ring, address, &c.queries, address, &c.kv, address,
                          &c.query_gain, address, &c.slots, address, &c.starts, address, &c.lasts, address,
                          &c.positions, address, &c.out, &c.batch, &c.depth, &c.heads, &c.reach, &c.query_eps,
                          &c.causal))
        return nullptr;
    return run_without_gil([&] { attend(span_kernel(tier), team, ring, c); });
}

PyMethodDef methods[] = {
    {"store_keys_and_values", call_store_keys_and_values, METH_VARARGS, nullptr},
    {"attend", call_attend, METH_VARARGS, nullptr},
    {},
};

PyModuleDef module = {
    PyModuleDef_HEAD_INIT, "_dense", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace dspark

PyMODINIT_FUNC PyInit__dense() { return PyModuleDef_Init(&dspark::module); }
