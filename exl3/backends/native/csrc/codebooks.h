// From states to products: the methods that trellis.h's kernels are instantiated with.

constexpr uint32_t kMul1Multiplier = 0x83DCD12D;
constexpr float kMul1Step = 887 / 0x1p17f;  // a mul1 value is kMul1Step * byte sum - kMul1Offset
constexpr float kMul1Offset = 452608 / 0x1p17f;

// Adding 8192 x and taking it away again rounds x to fp16's 11 bits, to nearest even. That holds in fp16's
// normal range for an x of at most 23 bits, which covers every codebook.
INLINE F32 round_to_half(F32 x) {
    const F32 shifter = F32(U32(x) + (13 << 23));
    return (x + shifter) - shifter;
}

struct Mul1 {
    explicit Mul1(Kind) {}

    INLINE F32 operator()(U32 states) const {
        const F32 sums = F32(add_bytes(U32(splat(0x1p23f)), states * kMul1Multiplier));  // 2^23 + byte sum
        constexpr float kShift = 0x1p23f * kMul1Step + kMul1Offset;                      // exact
        if constexpr (kLanes == 4)
            return round_to_half((sums - 0x1p23f) * kMul1Step - kMul1Offset);  // no FMA
        // With FMA, 8192 x comes first and x itself is never needed.
        const F32 shifter = multiply_add(sums, splat(8192 * kMul1Step), splat(-8192 * kShift));
        return multiply_add(shifter, splat(0x1p-13f), shifter) - shifter;
    }
};

// 3inst and mcg: the sum of two fp16 numbers cut from a hash.
struct HalfSum {
    uint32_t multiplier, increment;

    explicit HalfSum(Kind kind)
        : multiplier(kind == Kind::Mcg ? 0xCBAC1FED : 89226354),
          increment(kind == Kind::Mcg ? 0 : 64248484) {}

    // The masked bits never reach the top of the exponent, so widening is a shift and a constant.
    static INLINE F32 top_half(U32 hash) { return F32((U32(I32(hash) >> 3) & 0x81FFE000) ^ 0x3F6C0000); }

    INLINE F32 operator()(U32 states) const {
        const U32 hash = states * multiplier + increment;
        return round_to_half(top_half(hash) + top_half(hash << 16));
    }
};

// Exactly decoded weights and fp32 sums.
template <class Codebook>
struct Exact {
    using Sum = F32;
    Codebook codebook;

    explicit Exact(Kind kind) : codebook(kind) {}
    static INLINE Sum start(const Staged&) { return F32{}; }
    static INLINE F32 finish(Sum sum, const Staged&, F32 total) { return total + sum; }

    // Adds inputs 2 * pair and 2 * pair + 1 of each row.
    template <int Rows, int Columns>
    INLINE void add(const Pair (&states)[Columns], const Staged* x, int64_t pair,
                    Sum (&sums)[Rows][Columns]) const {
        UNROLL for (int i = 0; i < 2; ++i) {
            F32 weights[Columns];
            UNROLL for (int c = 0; c < Columns; ++c)
                weights[c] = codebook(i ? states[c].second : states[c].first);
            UNROLL for (int r = 0; r < Rows; ++r) {
                UNROLL for (int c = 0; c < Columns; ++c)
                    sums[r][c] = multiply_add(weights[c], splat(x[r].real.values[2 * pair + i]), sums[r][c]);
            }
        }
    }
};

#ifdef INTEGER_PRODUCTS
// mul1 without its rounding to fp16 is linear in the byte sum, so byte sums multiply int16 activations
// directly. Partial sums may wrap; a block's total can't, as 510.3 * 128 * 32767 < 2^31.
struct Mul1Integer {
    using Sum = U32;

    explicit Mul1Integer(Kind) {}
    static INLINE Sum start(const Staged& x) { return U32{} + uint32_t(x.integer.start); }
    static INLINE F32 finish(Sum sum, const Staged& x, F32 total) {
        return multiply_add(to_float(I32(sum)), splat(x.integer.scale), total);
    }

#ifndef HALFWORD_LANES
    template <int Rows, int Columns>
    INLINE void add(const Pair (&states)[Columns], const Staged* x, int64_t pair,
                    Sum (&sums)[Rows][Columns]) const {
        U32 weights[Columns];
        UNROLL for (int c = 0; c < Columns; ++c)
            weights[c] = paired_byte_sums(states[c], kMul1Multiplier);
        UNROLL for (int r = 0; r < Rows; ++r) {
            UNROLL for (int c = 0; c < Columns; ++c)
                sums[r][c] = add_pair_products(sums[r][c], weights[c], x[r].integer.pairs[pair]);
        }
    }
#endif

    static void stage(const Block& x, Staged& out) {
        // Compared as integers, NaN is the largest magnitude, so it reaches the scale and every output.
        I32 peaks = I32(splat(0x1p-100f));
        for (int i = 0; i < kBlock; i += kLanes) {
            const I32 magnitudes = load<I32>(x.values + i) & 0x7FFFFFFF;
            peaks = magnitudes > peaks ? magnitudes : peaks;
        }
        int32_t peak_bits = 0;
        for (int lane = 0; lane < kLanes; ++lane)
            peak_bits = peaks[lane] > peak_bits ? peaks[lane] : peak_bits;
        const float peak = load<float>(&peak_bits);

        alignas(64) int16_t levels[kBlock];
        int32_t total = 0;
        for (int i = 0; i < kBlock; ++i) {
            const float rounded = x.values[i] * (32767 / peak) + kRounder;
            levels[i] = int16_t(load<int32_t>(&rounded));
            total += levels[i];
        }
        for (int i = 0; i < kBlock / 2; i += kLanes) store(out.integer.pairs + i, pair_levels(levels, i));
        out.integer.start = int32_t(total * -(double(kMul1Offset) / kMul1Step));
        out.integer.scale = peak * (kMul1Step / 32767);
    }
};
#endif
