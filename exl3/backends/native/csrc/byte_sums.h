// AVX2's integer products. Sixteen registers can't hold decoding and several rows' sums at once, so a chunk
// is decoded into the first-level cache, and multiplied from there.
//
// The rings are laid out as in trellis.h, but in 16-bit lanes: the low half of a 32-bit lane holds a quarter
// of one band's ring, and the high half the same quarter of the next band's. So inputs i and i + 16 pair up.

typedef uint16_t U16 __attribute__((vector_size(sizeof(U32))));

constexpr int kPrefetchBytes = 4096;

struct ByteSums {
    U32 by_pair[kBlock / 2][4];  // [pair of inputs][column]
};

// Hides a value's origin, so that the compiler keeps the order in which the instructions are written.
template <class Vector>
INLINE void keep_order(Vector& value) {
    asm volatile("" : "+x"(value));
}

template <int HalfBits>
INLINE U16 read_states(const U16* halves, int position) {
    // A word's earlier bits are in its high half, hence the ^ 1.
    const int start = ((position + 1) * HalfBits >> 1) - 16, half = start >> 4, shift = start & 15;
    const U16 first =
        half < 0 ? U16(permute<PreviousQuarter>(U32(halves[2 * HalfBits - 2]))) : halves[half ^ 1];
    return shift ? first << shift | halves[(half + 1) ^ 1] >> (16 - shift) : first;
}

// A step takes a quad's four states together, since one alone would wait on its own results. Their hashes are
// built in halves, from 16-bit multiplies, which are what limits this loop.
template <int HalfBits>
void decode_chunk(const uint8_t* chunk, ByteSums& out) {
    constexpr uint16_t kLow = uint16_t(kMul1Multiplier), kHigh = kMul1Multiplier >> 16;
    const U16* halves = reinterpret_cast<const U16*>(chunk);
    NO_UNROLL for (int64_t pair = 0; pair < kBlock / 2; pair += 16, halves += 2 * HalfBits) {
        U16 states[4], tops[4], bottoms[4];
        UNROLL for (int i = 0; i < 4; ++i)
            keep_order(states[i] = read_states<HalfBits>(halves, i));
        UNROLL for (int step = 0; step < 16; ++step) {
            if (step < HalfBits) __builtin_prefetch(halves + kPrefetchBytes / sizeof(U16) + 2 * step);
            UNROLL for (int i = 0; i < 4; ++i) {
                U16 carry = U16(_mm256_mulhi_epu16(Int(states[i]), Int(U16{} + kLow)));
                keep_order(carry);
                keep_order(tops[i] = states[i] * kHigh);
                keep_order(bottoms[i] = states[i] * kLow);
                keep_order(tops[i] += carry);
            }
            const int column = step / 8 * 2 + step % 2, quad = step / 2 % 4;
            UNROLL for (int i = 0; i < 4; ++i) {
                keep_order(bottoms[i] = U16(add_byte_pairs(Int(bottoms[i]))));
                keep_order(tops[i] = U16(add_byte_pairs(Int(tops[i]))));
                if (step < 15) keep_order(states[i] = read_states<HalfBits>(halves, 4 * step + 4 + i));
                keep_order(tops[i] += bottoms[i]);
                out.by_pair[pair + 2 * quad + i % 2 + i / 2 * 8][column] = U32(tops[i]);
            }
        }
    }
}

// Adds to `totals` in lane order. The integer sums are exact, so their order changes no bit.
template <int Rows>
void add_byte_sums(const ByteSums& weights, const Staged* x, float* totals) {
    constexpr int kColumns = 4 * Rows <= kAccumulators ? 4 : 2, kPairsAtOnce = Rows == 1 ? 16 : 2;
    UNROLL for (int column = 0; column < 4; column += kColumns) {
        U32 sums[Rows][kColumns];
        UNROLL for (int r = 0; r < Rows; ++r) {
            UNROLL for (int c = 0; c < kColumns; ++c)
                sums[r][c] = Mul1Integer::start(x[r]);
        }
        NO_UNROLL for (int64_t first = 0; first < kBlock / 2; first += kPairsAtOnce) {
            UNROLL for (int64_t pair = first; pair < first + kPairsAtOnce; ++pair) {
                U32 columns[kColumns], products[kColumns];
                UNROLL for (int c = 0; c < kColumns; ++c) {
                    columns[c] = weights.by_pair[pair][column + c];
                    if (Rows > 1) keep_order(columns[c]);  // or each row would load it again
                }
                UNROLL for (int r = 0; r < Rows; ++r) {
                    const Int levels = _mm256_set1_epi32(x[r].integer.pairs[pair]);
                    UNROLL for (int c = 0; c < kColumns; ++c)
                        keep_order(products[c] = U32(_mm256_madd_epi16(Int(columns[c]), levels)));
                    UNROLL for (int c = 0; c < kColumns; ++c)
                        keep_order(sums[r][c] += products[c]);
                }
            }
        }
        UNROLL for (int i = 0; i < Rows * kColumns; ++i) {
            const int r = i / kColumns, c = i % kColumns;
            float* total = totals + r * kBlock + (column + c) * kLanes;
            store(total, Mul1Integer::finish(sums[r][c], x[r], load<F32>(total)));
        }
    }
}

template <int... Index>
constexpr auto chunk_decoders(std::integer_sequence<int, Index...>) {
    // Rates run from 1 bit, in halves up to 4 and then whole. The others would only cost compile time.
    return std::array{decode_chunk<(Index + 2 > 8 ? (Index + 2) & ~1 : Index + 2)>...};
}

void multiply_byte_sums(const Matrix& matrix, int64_t block, const Staged* x, int rows, Block* out) {
    static constexpr auto decoders = chunk_decoders(std::make_integer_sequence<int, 15>{});
    static constexpr std::array kernels = {add_byte_sums<1>, add_byte_sums<2>, add_byte_sums<3>,
                                           add_byte_sums<4>, add_byte_sums<5>};
    const int passes = (rows - 1) / int(kernels.size()) + 1, pass = (rows - 1) / passes + 1;
    for (int i = 0; i < kBlock; i += 32) __builtin_prefetch(matrix.svh + block * kBlock + i);
    const int64_t in_blocks = count_blocks(matrix.inputs);
    const int64_t chunk_bytes = kBands * matrix.half_bits * sizeof(U32);
    const uint8_t* chunk = matrix.weights + block * (kBlock / kPanel) * in_blocks * chunk_bytes;
    ByteSums weights;
    for (int panel = 0; panel < kBlock; panel += kPanel) {
        for (int64_t in_block = 0; in_block < in_blocks; ++in_block, chunk += chunk_bytes) {
            for (int row = 0; row < pass; ++row) {  // activations arrive while the chunk is decoded
                UNROLL for (size_t i = 0; i < sizeof x->integer; i += 64)
                    __builtin_prefetch(reinterpret_cast<const char*>(x + in_block * rows + row) + i);
            }
            decoders[matrix.half_bits - 2](chunk, weights);
            for (int row = 0; row < rows; row += pass) {
                const int count = rows - row < pass ? rows - row : pass;
                kernels[count - 1](weights, x + in_block * rows + row, out[row].values + panel);
            }
        }
    }
    for (int row = 0; row < rows; ++row) finish_trellis(matrix, block, out[row]);
}
