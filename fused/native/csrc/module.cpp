// The Python module.
#include "../../../exl3/backends/native/csrc/binding.h"
#include "attention.h"

namespace dspark {
namespace {

// A converter, as `address` is.
int ring_of(PyObject* fields, void* target) {
    Ring& ring = *static_cast<Ring*>(target);
    return PyArg_ParseTuple(fields, "O&O&O&O&O&LLLLLLLLpppff", address, &ring.cells, address, &ring.table,
                            address, &ring.key_gain, address, &ring.value_gain, address, &ring.frequencies,
                            &ring.slots, &ring.window, &ring.owners, &ring.entries, &ring.kv_heads,
                            &ring.head_size, &ring.value_size, &ring.pairs, &ring.bf16, &ring.interleaved,
                            &ring.own_values, &ring.key_eps, &ring.value_eps);
}

PyObject* call_store_keys_and_values(PyObject*, PyObject* arguments) {
    Ring ring;
    const float* kv;
    const int64_t *slots, *positions, *owners;
    long long rows;
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&O&L", ring_of, &ring, address, &kv, address, &slots, address,
                          &positions, address, &owners, &rows))
        return nullptr;
    return run_without_gil([&] { store_keys_and_values(ring, kv, slots, positions, owners, rows); });
}

PyObject* call_attend(PyObject*, PyObject* arguments) {
    int tier;
    Team team;
    Ring ring;
    Attention c;
    if (!PyArg_ParseTuple(arguments, "(iiO&)O&O&O&O&O&O&O&O&O&O&LLLLLLfff", &tier, &team.threads, address,
                          &team.openmp, ring_of, &ring, address, &c.queries, address, &c.kv, address,
                          &c.query_gain, address, &c.sinks, address, &c.slots, address, &c.starts, address,
                          &c.lasts, address, &c.positions, address, &c.out, &c.batch, &c.depth, &c.heads,
                          &c.reach, &c.rows_ahead, &c.row_window, &c.query_eps, &c.score_scale,
                          &c.value_scale))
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
