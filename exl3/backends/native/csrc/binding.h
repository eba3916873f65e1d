// What the extension modules share. They take raw addresses, which their callers have checked, and the .pyi
// files name the arguments.
#pragma once

#include <Python.h>

#include <cstring>
#include <new>
#include <stdexcept>
#include <string>

namespace dspark {

// A converter for PyArg_ParseTuple's "O&", to a pointer of any type.
inline int address(PyObject* number, void* target) {
    void* pointer = PyLong_AsVoidPtr(number);
    std::memcpy(target, &pointer, sizeof pointer);
    return !PyErr_Occurred();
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

}  // namespace dspark

#define DEFINE_MODULE(name, methods)                                                     \
    PyMODINIT_FUNC PyInit_##name() {                                                     \
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, #name, nullptr, 0, methods}; \
        return PyModuleDef_Init(&module);                                                \
    }
