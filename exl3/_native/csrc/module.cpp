// The Python module. It takes raw addresses, which its callers have checked; _kernels.pyi names the
// arguments.
#include <Python.h>

#include <new>
#include <stdexcept>
#include <string>

#include "operations.h"

namespace dspark {
namespace {

std::vector<const Tier*> detect_tiers() {
    std::vector<const Tier*> tiers = {&kPortable};
#ifdef __x86_64__
    __builtin_cpu_init();
    // Every processor with AVX2 and FMA has F16C, which older compilers can't ask about.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) tiers.push_back(&kAvx2);
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512vnni"))
        tiers.push_back(&kAvx512);
#endif
    return tiers;
}

const std::vector<const Tier*> kTiers = detect_tiers();

template <class T>
T* at(long long address) {
    return reinterpret_cast<T*>(static_cast<uintptr_t>(address));
}

// The arguments that every operation starts with.
struct Where {
    int tier, threads;
    long long openmp;
};

template <class Operation>
PyObject* run_without_gil(const Where& where, const Operation& operation) {
    PyObject* error_type = nullptr;
    std::string message;
    Py_BEGIN_ALLOW_THREADS;
    try {
        const auto openmp = reinterpret_cast<OpenMpParallel>(static_cast<uintptr_t>(where.openmp));
        operation(*kTiers.at(where.tier), Team{std::max(1, where.threads), openmp});
    } catch (const std::bad_alloc&) {
        error_type = PyExc_MemoryError;
    } catch (const std::exception& error) {
        error_type = PyExc_ValueError;
        message = error.what();
    }
    Py_END_ALLOW_THREADS;
    if (!error_type) Py_RETURN_NONE;
    PyErr_SetString(error_type, message.c_str());
    return nullptr;
}

PyObject* call_tiers(PyObject*, PyObject*) {
    PyObject* list = PyList_New(kTiers.size());
    for (size_t i = 0; list && i < kTiers.size(); ++i) {
        PyObject* entry = Py_BuildValue("si", kTiers[i]->name, kTiers[i]->lanes);
        if (!entry || PyList_SetItem(list, i, entry)) Py_CLEAR(list);
    }
    return list;
}

PyObject* call_linear(PyObject*, PyObject* arguments) {
    Where where;
    int count, grouped;
    long long matrices, x, kind, rows, stride, out;
    if (!PyArg_ParseTuple(arguments, "(iiL)Lip(LLLL)L", &where.tier, &where.threads, &where.openmp, &matrices,
                          &count, &grouped, &x, &kind, &rows, &stride, &out))
        return nullptr;
    return run_without_gil(where, [&](const Tier& tier, Team team) {
        linear(tier, team, at<Matrix>(matrices), count, grouped, {at<uint8_t>(x), Kind(kind), rows, stride},
               at<float>(out));
    });
}

PyObject* call_expert_bank(PyObject*, PyObject* arguments) {
    Where where;
    float limit;
    long long experts, routed, x, kind, rows, stride, ids, weights, top_k, out;
    if (!PyArg_ParseTuple(arguments, "(iiL)LLf(LLLL)(LLL)L", &where.tier, &where.threads, &where.openmp,
                          &experts, &routed, &limit, &x, &kind, &rows, &stride, &ids, &weights, &top_k, &out))
        return nullptr;
    return run_without_gil(where, [&](const Tier& tier, Team team) {
        expert_bank(tier, team, {at<Expert>(experts), routed, limit},
                    {at<uint8_t>(x), Kind(kind), rows, stride}, {at<int64_t>(ids), at<float>(weights), top_k},
                    at<float>(out));
    });
}

PyObject* call_viterbi(PyObject*, PyObject* arguments) {
    Where where;
    int half_bits;
    long long codebook, targets, tiles, states;
    if (!PyArg_ParseTuple(arguments, "(iiL)LiLLL", &where.tier, &where.threads, &where.openmp, &codebook,
                          &half_bits, &targets, &tiles, &states))
        return nullptr;
    return run_without_gil(where, [&](const Tier& tier, Team team) {
        viterbi(tier, team, at<float>(codebook), half_bits, at<float>(targets), tiles, at<int32_t>(states));
    });
}

PyMethodDef methods[] = {
    {"tiers", call_tiers, METH_NOARGS, nullptr},
    {"linear", call_linear, METH_VARARGS, nullptr},
    {"expert_bank", call_expert_bank, METH_VARARGS, nullptr},
    {"viterbi", call_viterbi, METH_VARARGS, nullptr},
    {},
};

PyModuleDef module = {
    PyModuleDef_HEAD_INIT, "_kernels", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace dspark

PyMODINIT_FUNC PyInit__kernels() { return PyModuleDef_Init(&dspark::module); }
