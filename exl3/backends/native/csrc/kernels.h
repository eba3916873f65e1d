// A tier's kernels, written once over the vector operations that the including file defines.
//
// Lanes are always outputs and activations are broadcast, so no sum crosses lanes. Each output adds its
// terms in one fixed order, whichever row count its kernel was instantiated for.

constexpr int kPanel = 4 * kLanes;  // outputs whose weights are stored together

#include "transforms.h"
#include "codebooks.h"
#include "trellis.h"
#include "plain.h"
#include "plain_formats.h"
#ifdef HALFWORD_LANES
#include "byte_sums.h"
#endif

void stage(const Matrix& matrix, int64_t block, const Block& x, Staged& out) {
    if (!matrix.is_trellis()) {
        out.real = x;
        return;
    }
    Block rotated;
    for (int i = 0; i < kBlock; i += kLanes)
        store(rotated.values + i, load<F32>(x.values + i) * load_fp16(matrix.suh + block * kBlock + i));
    hadamard(rotated);
#ifdef INTEGER_PRODUCTS
    if (matrix.kind == kIntegerKind) return Mul1Integer::stage(rotated, out);
#endif
    out.real = rotated;
}

void multiply(const Matrix& matrix, int64_t block, const Staged* x, int rows, Block* out) {
    __builtin_memset(out, 0, rows * sizeof(Block));
    switch (matrix.kind) {
        case Kind::Float32:
            return multiply_plain<Float32>(matrix, block, x, rows, out);
        case Kind::Float16:
            return multiply_plain<Float16>(matrix, block, x, rows, out);
        case Kind::BFloat16:
            return multiply_plain<BFloat16>(matrix, block, x, rows, out);
        case Kind::Fp8:
            return multiply_plain<Fp8>(matrix, block, x, rows, out);
        case Kind::Fp4:
            return multiply_plain<Fp4>(matrix, block, x, rows, out);
        case Kind::NvFp4:
            return multiply_plain<NvFp4>(matrix, block, x, rows, out);
        case Kind::ScaledFp8:
            return multiply_plain<ScaledFp8>(matrix, block, x, rows, out);
        case Kind::Int4:
            return multiply_plain<Integers<4>>(matrix, block, x, rows, out);
        case Kind::Int8:
            return multiply_plain<Integers<8>>(matrix, block, x, rows, out);
        case Kind::ThreeInst:
        case Kind::Mcg:
            return multiply_trellis(kernels_for<Exact<HalfSum>>(matrix.half_bits), matrix, block, x, rows,
                                    out);
        case Kind::Mul1Halfwords:
#ifdef HALFWORD_LANES
            return multiply_byte_sums(matrix, block, x, rows, out);
#endif
        case Kind::Mul1Integer:
#if defined(INTEGER_PRODUCTS) && !defined(HALFWORD_LANES)
            return multiply_trellis(kernels_for<Mul1Integer>(matrix.half_bits), matrix, block, x, rows, out);
#endif
        case Kind::Mul1:
            return multiply_trellis(kernels_for<Exact<Mul1>>(matrix.half_bits), matrix, block, x, rows, out);
    }
}

// Broadcast: a vector's states all continue from one node.
template <bool Broadcast>
void relax_nodes(const Relaxation step) {
    constexpr int kVectors = kNodeRun / kLanes;
    const int nodes = 1 << (16 - step.dropped_bits);
    const U32 spread = lane_numbers() >> step.new_bits;
    const float* values = step.values;
    for (int node = 0; node < nodes; node += kNodeRun) {
        F32 best[kVectors];
        UNROLL for (F32& cost : best)
            cost = splat(__builtin_inff());
        for (int state = node; state < 1 << 16; state += nodes, values += kNodeRun) {
            const float* costs = step.before + (state >> step.new_bits);
            UNROLL for (int v = 0; v < kVectors; ++v) {
                const float* cost = costs + (v * kLanes >> step.new_bits);
                const F32 before = Broadcast ? splat(*cost) : load_spread(cost, spread);
                const F32 error = step.target - load<F32>(values + v * kLanes);
                best[v] = smaller(multiply_add(error, error, before), best[v]);
            }
        }
        UNROLL for (int v = 0; v < kVectors; ++v)
            store(step.after + node + v * kLanes, best[v]);
    }
}

void relax(const Relaxation& step) {
    (1 << step.new_bits) >= kLanes ? relax_nodes<true>(step) : relax_nodes<false>(step);
}

constexpr Tier make_tier(const char* name) { return {name, kLanes, widen, stage, multiply, swiglu, relax}; }
