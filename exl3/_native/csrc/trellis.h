// Products straight from the trellis.
//
// A lane holds a quarter of a tile's ring: 64 positions, which cover 4 outputs by 16 inputs. Four
// consecutive positions (a quad) share an output, and take inputs 2q, 2q + 1, 2q + 8 and 2q + 9 of the
// tile, where q numbers the output's quads. The rate enters only as offsets and shift counts.

constexpr uint32_t kMul1Multiplier = 0x83DCD12D;
constexpr float kMul1Step = 887 / 0x1p17f;  // a mul1 value is kMul1Step * byte sum - kMul1Offset
constexpr float kMul1Offset = 452608 / 0x1p17f;
constexpr int kBands = kBlock / 16;  // tiles per block of inputs

// Nearest-even rounding to fp16's 11 bits, for values in its normal range with at most 23 bits set.
INLINE F32 round_to_half(F32 x) {
    const F32 shifter = F32(U32(x) + (13 << 23));  // 8192 x, made off the multiplier's busy ports
    return (x + shifter) - shifter;
}

struct Mul1 {
    explicit Mul1(Kind) {}

    INLINE F32 operator()(U32 states) const {
        const F32 sums = F32(add_bytes(U32(splat(0x1p23f)), states * kMul1Multiplier));  // 2^23 + byte sum
        constexpr float kShift = 0x1p23f * kMul1Step + kMul1Offset;                      // exact
        if constexpr (kLanes == 4) return round_to_half((sums - 0x1p23f) * kMul1Step - kMul1Offset);  // no FMA
        return round_to_half(multiply_add(sums, splat(kMul1Step), splat(-kShift)));
    }
};

// 3inst and mcg: the sum of two fp16 numbers cut from a hash.
struct HalfSum {
    uint32_t multiplier, increment;

    explicit HalfSum(Kind kind)
        : multiplier(kind == Kind::Mcg ? 0xCBAC1FED : 89226354), increment(kind == Kind::Mcg ? 0 : 64248484) {}

    // The masked bits never reach the top of the exponent, so widening is a shift and a constant.
    static INLINE F32 top_half(U32 hash) { return F32((U32(I32(hash) >> 3) & 0x81FFE000) ^ 0x3F6C0000); }

    INLINE F32 operator()(U32 states) const {
        const U32 hash = states * multiplier + increment;
        return round_to_half(top_half(hash) + top_half(hash << 16));
    }
};

// A quad's states lie in the top bits of two 32-bit windows, one pair in each. Up to 5 bits per weight
// the second window is the first, shifted.
struct Quad {
    U32 windows[2];
    Count to_second;  // moves a pair's second state to the bottom

    INLINE U32 second_at_bottom(int pair) const { return shift_right(windows[pair], to_second); }
};

// Exactly decoded weights and fp32 sums.
template <class Codebook>
struct Exact {
    using Sum = F32;
    Codebook codebook;

    explicit Exact(Kind kind) : codebook(kind) {}
    static INLINE Sum start(const Staged&) { return F32{}; }
    static INLINE F32 finish(Sum sum, const Staged&, F32 total) { return total + sum; }

    template <int Rows, int Columns>
    INLINE void add(const Quad (&quads)[Columns], const Staged* x, int first_pair, Sum (&sums)[Rows][Columns]) const {
        UNROLL for (int i = 0; i < 4; ++i) {
            F32 weights[Columns];
            UNROLL for (int c = 0; c < Columns; ++c)
                weights[c] = codebook(i % 2 ? quads[c].second_at_bottom(i / 2) & 0xFFFF : quads[c].windows[i / 2] >> 16);
            const float* inputs = x->real.values + 2 * first_pair + i / 2 * 8 + i % 2;
            UNROLL for (int r = 0; r < Rows; ++r) {
                UNROLL for (int c = 0; c < Columns; ++c)
                    sums[r][c] = multiply_add(weights[c], splat(inputs[r * kBlock]), sums[r][c]);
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

    template <int Rows, int Columns>
    INLINE void add(const Quad (&quads)[Columns], const Staged* x, int first_pair, Sum (&sums)[Rows][Columns]) const {
        UNROLL for (int pair = 0; pair < 2; ++pair) {
            U32 weights[Columns];
            UNROLL for (int c = 0; c < Columns; ++c)
                weights[c] = paired_byte_sums(quads[c].windows[pair], quads[c].second_at_bottom(pair), kMul1Multiplier);
            const int32_t* inputs = x->integer.pairs + first_pair + 4 * pair;
            UNROLL for (int r = 0; r < Rows; ++r) {
                UNROLL for (int c = 0; c < Columns; ++c)
                    sums[r][c] = add_pair_products(sums[r][c], weights[c], inputs[r * kBlock]);
            }
        }
    }

    static void stage(const Block& x, Staged& out) {
        // Compared as integers, NaN is the largest magnitude, so it reaches the scale and every output.
        I32 peaks = I32(splat(0x1p-100f));
        for (int i = 0; i < kBlock; i += kLanes) {
            const I32 magnitudes = load<I32>(x.values + i) & 0x7FFFFFFF;
            peaks = magnitudes > peaks ? magnitudes : peaks;
        }
        int32_t peak_bits = 0;
        for (int lane = 0; lane < kLanes; ++lane) peak_bits = peaks[lane] > peak_bits ? peaks[lane] : peak_bits;
        const float peak = load<float>(&peak_bits);

        alignas(64) int16_t levels[kBlock];
        int32_t total = 0;
        for (int i = 0; i < kBlock; ++i) {
            const float rounded = x.values[i] * (32767 / peak) + kRounder;
            levels[i] = int16_t(load<int32_t>(&rounded));
            total += levels[i];
        }
        for (int i = 0; i < kBlock / 2; i += kLanes) {
            const U32 pairs = load<U32>(levels + 2 * i);
            store(out.integer.pairs + i, pairs << 16 | pairs >> 16);
        }
        out.integer.start = int32_t(total * -(double(kMul1Offset) / kMul1Step));
        out.integer.scale = peak * (kMul1Step / 32767);
    }
};
#endif

struct PreviousQuarter {
    static constexpr int source(int lane) { return (lane & ~3) | ((lane - 1) & 3); }
};

// Where, in a lane's words, the 32 bits that start with one position's state lie.
struct Window {
    int high, low;  // byte offsets of the two words
    bool wraps;     // the high word is the last of the previous quarter
    Count left, right;

    Window() = default;
    INLINE Window(int position, int half_bits) {
        const int start = ((position + 1) * half_bits >> 1) - 16, word = start >> 5, shift = start & 31;
        wraps = word < 0;
        high = (wraps ? half_bits - 1 : word) * sizeof(U32);
        low = (word + 1 < half_bits ? word + 1 : word) * sizeof(U32);  // past the end, its bits go unused
        left = shift_count(shift);
        right = shift_count(shift ? 32 - shift : 31);  // as does the window's lowest bit
    }

    INLINE U32 read(const uint8_t* band) const {
        U32 first = load<U32>(band + high);
        if (__builtin_expect(wraps, 0)) first = permute<PreviousQuarter>(first);
        return shift_left(first, left) | shift_right(load<U32>(band + low), right);
    }
};

// Adds the product of one block of inputs and one panel of outputs to `totals`, in lane order.
// Wide: above 5 bits per weight, a quad doesn't fit one window.
template <class Method, bool Wide, int Rows>
void add_trellis_chunk(const Matrix& matrix, const uint8_t* chunk, const Staged* x, float* totals) {
    constexpr int kColumns = 2 * Rows <= kAccumulators ? 2 : 1;  // two chains hide the adder's latency
    const Method method(matrix.kind);
    const int half_bits = matrix.half_bits, band_bytes = half_bits * sizeof(U32);
    const Count to_second = shift_count(16 - (half_bits + 1) / 2), to_next_pair = shift_count(half_bits);
    const uint8_t* ahead = chunk + kBands * band_bytes + 2048;
    const int ahead_step = band_bytes / 16;

    for (int column = 0; column < 4; column += kColumns) {
        typename Method::Sum sums[Rows][kColumns];
        UNROLL for (int r = 0; r < Rows; ++r) {
            UNROLL for (int c = 0; c < kColumns; ++c) sums[r][c] = Method::start(x[r]);
        }
        _Pragma("GCC unroll 1") for (int quad = 0; quad < 4; ++quad) {
            Window windows[kColumns][1 + Wide];
            UNROLL for (int c = 0; c < kColumns; ++c) {
                const int position = (column + c) / 2 * 32 + quad * 8 + (column + c) % 2 * 4;
                UNROLL for (int w = 0; w <= Wide; ++w) windows[c][w] = Window(position + 2 * w, half_bits);
            }
            const uint8_t* band = chunk;
            _Pragma("GCC unroll 1") for (int pair = quad; pair < kBlock / 2; pair += 8, band += band_bytes) {
                Quad quads[kColumns];
                UNROLL for (int c = 0; c < kColumns; ++c) {
                    const U32 first = windows[c][0].read(band);
                    quads[c] = {{first, Wide ? windows[c][Wide].read(band) : shift_left(first, to_next_pair)}, to_second};
                    __builtin_prefetch(ahead += ahead_step);
                }
                method.add(quads, x, pair, sums);
            }
        }
        UNROLL for (int r = 0; r < Rows; ++r) {
            UNROLL for (int c = 0; c < kColumns; ++c) {
                float* total = totals + r * kBlock + (column + c) * kLanes;
                store(total, Method::finish(sums[r][c], x[r], load<F32>(total)));
            }
        }
    }
}

template <class Method, bool Wide, int... Index>
constexpr auto trellis_kernels(std::integer_sequence<int, Index...>) {
    return std::array{add_trellis_chunk<Method, Wide, Index + 1>...};
}

// From lane order to the layer's outputs.
void finish_trellis(const Matrix& matrix, int64_t block, Block& row) {
    Block ordered;
    for (int panel = 0; panel < kBlock; panel += kPanel) {
        UNROLL for (int column = 0; column < 4; ++column) {
            UNROLL for (int lane = 0; lane < kLanes; ++lane) {
                const int output = lane / 4 * 16 + lane % 4 * 2 + column / 2 + column % 2 * 8;
                ordered.values[panel + output] = row.values[panel + column * kLanes + lane];
            }
        }
    }
    hadamard(ordered);
    for (int i = 0; i < kBlock; i += kLanes) {
        const F32 y = load<F32>(ordered.values + i) * load_fp16(matrix.svh + block * kBlock + i);
        store(row.values + i, matrix.bias ? y + load_fp16(matrix.bias + block * kBlock + i) : y);
    }
}

template <class Method>
void multiply_trellis(const Matrix& matrix, int64_t block, const Staged* x, int rows, Block* out) {
    constexpr std::make_integer_sequence<int, kAccumulators> kRowCounts;
    static constexpr auto narrow = trellis_kernels<Method, false>(kRowCounts);
    static constexpr auto wide = trellis_kernels<Method, true>(kRowCounts);
    const auto& kernels = matrix.half_bits > 10 ? wide : narrow;
    const int pass = rows_per_pass(rows, kAccumulators);
    const int64_t in_blocks = count_blocks(matrix.inputs), chunk_bytes = kBands * matrix.half_bits * sizeof(U32);
    const uint8_t* chunk = matrix.weights + block * (kBlock / kPanel) * in_blocks * chunk_bytes;
    for (int panel = 0; panel < kBlock; panel += kPanel) {
        for (int64_t in_block = 0; in_block < in_blocks; ++in_block, chunk += chunk_bytes) {
            for (int row = 0; row < rows; row += pass) {
                const int count = rows - row < pass ? rows - row : pass;
                kernels[count - 1](matrix, chunk, x + in_block * rows + row, out[row].values + panel);
            }
        }
    }
    for (int row = 0; row < rows; ++row) finish_trellis(matrix, block, out[row]);
}
