// The Python module.
#include "binding.h"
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

// The arguments that every operation starts with.
struct Where {
    int tier;
    Team team;
};

// Converters, as `address` is.

int where_of(PyObject* fields, void* target) {
    Where& where = *static_cast<Where*>(target);
    return PyArg_ParseTuple(fields, "iiO&", &where.tier, &where.team.threads, address, &where.team.openmp);
}

int activations_of(PyObject* fields, void* target) {
    Activations& x = *static_cast<Activations*>(target);
    return PyArg_ParseTuple(fields, "O&LLL", address, &x.data, &x.kind, &x.rows, &x.row_stride);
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
    const Matrix* matrices;
    int count, grouped;
    Activations x;
    float* out;
    if (!PyArg_ParseTuple(arguments, "O&O&ipO&O&", where_of, &where, address, &matrices, &count, &grouped,
                          activations_of, &x, address, &out))
        return nullptr;
    return run_without_gil(
        [&] { linear(*kTiers.at(where.tier), where.team, matrices, count, grouped, x, out); });
}

PyObject* call_expert_bank(PyObject*, PyObject* arguments) {
    Where where;
    Bank bank;
    Activations x;
    Routing routing;
    float* out;
    if (!PyArg_ParseTuple(arguments, "O&O&LfO&(O&O&L)O&", where_of, &where, address, &bank.experts,
                          &bank.routed, &bank.limit, activations_of, &x, address, &routing.ids, address,
                          &routing.weights, &routing.top_k, address, &out))
        return nullptr;
    return run_without_gil([&] { expert_bank(*kTiers.at(where.tier), where.team, bank, x, routing, out); });
}

PyObject* call_viterbi(PyObject*, PyObject* arguments) {
    Where where;
    const float *codebook, *targets;
    int half_bits;
    long long tiles;
    int32_t* states;
    if (!PyArg_ParseTuple(arguments, "O&O&iO&LO&", where_of, &where, address, &codebook, &half_bits, address,
                          &targets, &tiles, address, &states))
        return nullptr;
    return run_without_gil(
        [&] { viterbi(*kTiers.at(where.tier), where.team, codebook, half_bits, targets, tiles, states); });
}

PyMethodDef methods[] = {
    {"tiers", call_tiers, METH_NOARGS, nullptr},
    {"linear", call_linear, METH_VARARGS, nullptr},
    {"expert_bank", call_expert_bank, METH_VARARGS, nullptr},
    {"viterbi", call_viterbi, METH_VARARGS, nullptr},
    {},
};

}  // namespace
}  // namespace dspark

DEFINE_MODULE(_kernels, dspark::methods)
