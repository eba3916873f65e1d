// The CPU's `enter_sublayer`. In torch it is some 150 tiny ops, most of them Sinkhorn's.

#include "../../exl3/backends/native/csrc/binding.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define FOR_EACH_ISA __attribute__((target_clones("avx512f", "avx2", "default"), flatten))
#else
#define FOR_EACH_ISA
#endif

namespace {

constexpr int kMaxCopies = 16;
constexpr int kLanes = 32;  // partial sums, so that every instruction set adds in the same order

struct Bf16 {
    uint16_t bits;
};

float widen(float x) { return x; }

float widen(Bf16 x) {
    uint32_t bits = uint32_t(x.bits) << 16;
    float wide;
    std::memcpy(&wide, &bits, sizeof wide);
    return wide;
}

template <class T>
T narrow(float x) {
    return x;
}

template <>
Bf16 narrow(float x) {
    uint32_t bits;
    std::memcpy(&bits, &x, sizeof bits);
    uint32_t nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return {uint16_t((bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : nearest_even)};
}

float dot(const float* a, const float* b, int64_t count) {
    float sums[kLanes] = {};
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes)
        for (int lane = 0; lane < kLanes; ++lane) sums[lane] += a[i + lane] * b[i + lane];
    float total = 0;
    for (; i < count; ++i) total += a[i] * b[i];
    for (float sum : sums) total += sum;
    return total;
}

float inverse_rms(const float* x, int64_t count, float eps) { return 1 / std::sqrt(dot(x, x, count) / count + eps); }

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

struct Streams {
    void* values;
    float *pre, *post, *combine;
};

struct Call {
    Streams old, fresh;
    float *output, *fn, *base, *scale, *gain;
    void* normed;
    float* scratch;  // [copies + 1, hidden]: a row's new streams, then their collapse
    long long rows, hidden;
    int copies, iterations, bf16, carry;
    float floor, eps;
};

template <class T>
void join(const Call& call, int64_t row) {
    const int64_t hidden = call.hidden, copies = call.copies;
    const T* values = static_cast<T*>(call.old.values) + row * copies * hidden;
    const float* output = call.output + row * hidden;
    for (int to = 0; to < copies; ++to) {
        float* stream = call.scratch + to * hidden;
        std::fill_n(stream, hidden, 0.f);
        for (int from = 0; from < copies; ++from) {
            const float share = call.old.combine[(row * copies + from) * copies + to];
            for (int64_t i = 0; i < hidden; ++i) stream[i] += share * widen(values[from * hidden + i]);
        }
        const float post = call.old.post[row * copies + to];
        T* stored = static_cast<T*>(call.fresh.values) + (row * copies + to) * hidden;
        for (int64_t i = 0; i < hidden; ++i) stored[i] = narrow<T>(post * widen(narrow<T>(output[i])) + stream[i]);
        for (int64_t i = 0; i < hidden; ++i) stream[i] = widen(stored[i]);
    }
}

template <class T>
void collapse(const Call& call, int64_t row) {
    const int64_t hidden = call.hidden, copies = call.copies;
    float* collapsed = call.scratch + copies * hidden;
    std::fill_n(collapsed, hidden, 0.f);
    for (int copy = 0; copy < copies; ++copy) {
        const float pre = (call.carry ? call.old : call.fresh).pre[row * copies + copy];
        for (int64_t i = 0; i < hidden; ++i) collapsed[i] += pre * call.scratch[copy * hidden + i];
    }
    for (int64_t i = 0; i < hidden; ++i) collapsed[i] = widen(narrow<T>(collapsed[i]));
    const float factor = inverse_rms(collapsed, hidden, call.eps);
    T* normed = static_cast<T*>(call.normed) + row * hidden;
    for (int64_t i = 0; i < hidden; ++i) normed[i] = narrow<T>(call.gain[i] * collapsed[i] * factor);
}

// Divides each line of a square matrix by its sum. Lines start `across` apart, and their entries `along`.
void balance(float* matrix, int size, int across, int along, float floor) {
    for (float* line = matrix; line < matrix + size * across; line += across) {
        float sum = 0;
        for (int i = 0; i < size; ++i) sum += line[i * along];
        for (int i = 0; i < size; ++i) line[i * along] /= sum + floor;
    }
}

void mix(const Call& call, int64_t row) {
    const int copies = call.copies, cells = copies * copies;
    const int64_t width = copies * call.hidden;
    const float factor = inverse_rms(call.scratch, width, call.eps);
    auto score = [&](int index, int kind) {
        return dot(call.scratch, call.fn + index * width, width) * factor * call.scale[kind] + call.base[index];
    };
    float* combine = call.fresh.combine + row * cells;
    for (int i = 0; i < copies; ++i) {
        call.fresh.pre[row * copies + i] = sigmoid(score(i, 0)) + call.floor;
        call.fresh.post[row * copies + i] = 2 * sigmoid(score(copies + i, 1));
        float scores[kMaxCopies];
        for (int j = 0; j < copies; ++j) scores[j] = score((2 + i) * copies + j, 2);
        const float peak = *std::max_element(scores, scores + copies);
        for (int j = 0; j < copies; ++j) combine[i * copies + j] = std::exp(scores[j] - peak);
    }
    balance(combine, copies, copies, 1, 0);
    for (int cell = 0; cell < cells; ++cell) combine[cell] += call.floor;
    for (int iteration = 0; iteration < call.iterations; ++iteration) {
        if (iteration) balance(combine, copies, copies, 1, call.floor);
        balance(combine, copies, 1, copies, call.floor);
    }
}

FOR_EACH_ISA void run(const Call& call) {
    for (int64_t row = 0; row < call.rows; ++row) {
        call.bf16 ? join<Bf16>(call, row) : join<float>(call, row);
        mix(call, row);
        call.bf16 ? collapse<Bf16>(call, row) : collapse<float>(call, row);
    }
}

PyObject* enter_sublayer(PyObject*, PyObject* args) {
    using dspark::address;
    Call c;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&O&O&O&O&O&O&O&O&O&LLiippff", address, &c.old.values, address, &c.old.pre,
                          address, &c.old.post, address, &c.old.combine, address, &c.fresh.values, address,
                          &c.fresh.pre, address, &c.fresh.post, address, &c.fresh.combine, address, &c.output, address,
                          &c.fn, address, &c.base, address, &c.scale, address, &c.gain, address, &c.normed, address,
                          &c.scratch, &c.rows, &c.hidden, &c.copies, &c.iterations, &c.bf16, &c.carry, &c.floor,
                          &c.eps))
        return nullptr;
    if (c.copies < 1 || c.copies > kMaxCopies)
        return PyErr_Format(PyExc_ValueError, "there may be 1 to %d streams, not %d", kMaxCopies, c.copies);
    return dspark::run_without_gil([&] { run(c); });
}

PyMethodDef methods[] = {{"enter_sublayer", enter_sublayer, METH_VARARGS, nullptr}, {}};

}  // namespace

DEFINE_MODULE(_streams, methods)
