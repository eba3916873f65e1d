// The Python module.
#include "../../../exl3/backends/native/csrc/binding.h"
#include "attention.h"

namespace dspark {
namespace {

// A converter, as `address` is.
int ring_of(PyObject* fields, void* target) {
    Ring& ring = *static_cast<Ring*>(target);
    return PyArg_ParseTuple(fields, "O&O&O&LLLLpf", address, &ring.cells, address, &ring.key_gain, address,
                            &ring.frequencies, &ring.slots, &ring.window, &ring.kv_heads, &ring.head_size,
                            &ring.bf16, &ring.key_eps);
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

}  // namespace
}  // namespace dspark

DEFINE_MODULE(_dense, dspark::methods)
