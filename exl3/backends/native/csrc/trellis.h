// Products straight from the trellis.
//
// A lane holds a quarter of a tile's ring: 64 positions, which cover 4 outputs (columns) by 16 inputs.
// Four consecutive positions, a quad, share a column. Its quad q takes inputs 2q, 2q + 1, 2q + 8 and 2q + 9.

constexpr int kBands = kBlock / 16;  // tiles per block of inputs

constexpr int first_position(int column, int quad) { return column / 2 * 32 + quad * 8 + column % 2 * 4; }

struct PreviousQuarter {
    static constexpr int source(int lane) { return (lane & ~3) | ((lane - 1) & 3); }
};

// Where, in a lane's words, the 32 bits that start with one position's state lie.
struct Window {
    Count left, right;
    int64_t high, low;  // byte offsets of the two words
    bool wraps;         // the high word is the last of the previous quarter

    void locate(int position, int half_bits) {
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

// A rate, as the offsets and shift counts that let one kernel serve them all.
struct Rate {
    int64_t band_bytes;
    Count to_second, to_next_pair;
    Window windows[4][4][2];  // [column][quad][pair]

    void set(int half_bits) {
        band_bytes = half_bits * sizeof(U32);
        to_second = shift_count(16 - (half_bits + 1) / 2);
        to_next_pair = shift_count(half_bits);
        for (int column = 0; column < 4; ++column)
            for (int quad = 0; quad < 4; ++quad)
                for (int pair = 0; pair < 2; ++pair)
                    windows[column][quad][pair].locate(first_position(column, quad) + 2 * pair, half_bits);
    }
};

const Rate& find_rate(int half_bits) {
    // Filled on first use: at load time this tier's instructions may not exist.
    static const struct Rates {
        Rate by_half_bits[17];
        Rates() {
            for (int i = 2; i <= 16; ++i) by_half_bits[i].set(i);
        }
    } rates;
    return rates.by_half_bits[half_bits];
}

// Reads one quad of each of `Columns` columns. Wide: above 5 bits per weight, a quad needs two windows.
template <bool Wide>
struct AnyRate {
    template <int Columns>
    static INLINE void read(const Rate& rate, int column, int quad, const uint8_t* band,
                            Pair (&pairs)[2][Columns]) {
        UNROLL for (int c = 0; c < Columns; ++c) {
            const Window* windows = rate.windows[column + c][quad];
            const U32 first = windows[0].read(band);
            pairs[0][c] = on_top(rate, first);
            pairs[1][c] = on_top(rate, Wide ? windows[1].read(band) : shift_left(first, rate.to_next_pair));
        }
    }

    static INLINE Pair on_top(const Rate& rate, U32 window) {
        const U32 second = shift_right(window, rate.to_second);
        return {window >> 16, second & 0xFFFF};
    }
};

// The routed experts' rate. One window holds both columns' quads, a byte apart, so they share its shifts.
struct TwoBits {
    static INLINE void read(const Rate& rate, int column, int quad, const uint8_t* band,
                            Pair (&pairs)[2][2]) {
        const U32 w = rate.windows[column][quad][0].read(band);  // state i is its bits 16 - 2i and up
        pairs[0][0] = {w >> 16, middle_bytes(w >> 6)};
        pairs[1][0] = {middle_bytes(w >> 4), middle_bytes(w >> 2)};
        pairs[0][1] = {middle_bytes(w), (w >> 6) & 0xFFFF};
        pairs[1][1] = {(w >> 4) & 0xFFFF, (w >> 2) & 0xFFFF};
    }
};

// Adds the product of one block of inputs and one panel of outputs to `totals`, in lane order.
template <class Method, class Bits, int Rows>
void add_trellis_chunk(Kind kind, const Rate& rate, const uint8_t* chunk, const Staged* x, float* totals) {
    constexpr int kColumns = 2 * Rows <= kAccumulators ? 2 : 1;  // two chains hide the adder's latency
    const Method method(kind);
    // The loop reads its chunk out of order, which defeats the hardware prefetcher. Its 128 steps fetch a
    // later one.
    const int64_t band_bytes = rate.band_bytes, ahead_step = band_bytes / 16;
    const uint8_t* ahead = chunk + kBands * band_bytes + 2048;

    for (int column = 0; column < 4; column += kColumns) {
        typename Method::Sum sums[Rows][kColumns];
        UNROLL for (int r = 0; r < Rows; ++r) {
            UNROLL for (int c = 0; c < kColumns; ++c)
                sums[r][c] = Method::start(x[r]);
        }
        NO_UNROLL for (int quad = 0; quad < 4; ++quad) {
            const uint8_t* band = chunk;
            NO_UNROLL for (int64_t pair = quad; pair < kBlock / 2; pair += 8, band += band_bytes) {
                UNROLL for (int c = 0; c < kColumns; ++c)
                    __builtin_prefetch(ahead += ahead_step);
                Pair states[2][kColumns];
                Bits::read(rate, column, quad, band, states);
                method.add(states[0], x, pair, sums);
                method.add(states[1], x, pair + 4, sums);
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

using TrellisKernel = void (*)(Kind, const Rate&, const uint8_t*, const Staged*, float*);

// Null for the row counts that aren't worth their compile time: above 10, all but multiples of a block's 5.
template <class Method, class Bits, int Rows>
constexpr TrellisKernel trellis_kernel() {
    if constexpr (Rows == 0 || (Rows > 10 && Rows % 5)) {
        return nullptr;
    } else if constexpr (std::is_same_v<Bits, TwoBits> && Rows > 5) {
        return add_trellis_chunk<Method, AnyRate<false>, Rows>;
    } else {
        return add_trellis_chunk<Method, Bits, Rows>;
    }
}

template <class Method, class Bits, int... Rows>
const TrellisKernel* kernels_by_rows(std::integer_sequence<int, Rows...>) {
    static constexpr TrellisKernel kernels[] = {trellis_kernel<Method, Bits, Rows>()...};
    return kernels;
}

template <class Method>
const TrellisKernel* kernels_for(int half_bits) {
    constexpr std::make_integer_sequence<int, kAccumulators + 1> kRows;
    if constexpr (!std::is_same_v<Method, Exact<HalfSum>>) {  // the older codebooks make do with one
        if (half_bits == 4) return kernels_by_rows<Method, TwoBits>(kRows);
        if (half_bits <= 10) return kernels_by_rows<Method, AnyRate<false>>(kRows);
    }
    return kernels_by_rows<Method, AnyRate<true>>(kRows);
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

void multiply_trellis(const TrellisKernel* kernels, const Matrix& matrix, int64_t block, const Staged* x,
                      int rows, Block* out) {
    const Rate& rate = find_rate(matrix.half_bits);
    for (int i = 0; i < kBlock; i += 32) __builtin_prefetch(matrix.svh + block * kBlock + i);
    const int64_t in_blocks = count_blocks(matrix.inputs), chunk_bytes = kBands * rate.band_bytes;
    const uint8_t* chunk = matrix.weights + block * (kBlock / kPanel) * in_blocks * chunk_bytes;
    for (int panel = 0; panel < kBlock; panel += kPanel) {
        for (int64_t in_block = 0; in_block < in_blocks; ++in_block, chunk += chunk_bytes) {
            for (int row = 0, count; row < rows; row += count) {
                count = rows - row < kAccumulators ? rows - row : kAccumulators;
                while (!kernels[count]) --count;
                kernels[count](matrix.kind, rate, chunk, x + in_block * rows + row, out[row].values + panel);
            }
        }
    }
    for (int row = 0; row < rows; ++row) finish_trellis(matrix, block, out[row]);
}
