// Products with FP8 and dense weights, which are stored as [panel][input][output within the panel].

constexpr int kRun = 32;  // inputs are padded to this, the side of an FP8 scale's block

struct Float32 {
    static constexpr int kBytes = 4;
    static INLINE F32 read(const uint8_t* source) { return load<F32>(source); }
};

struct Float16 {
    static constexpr int kBytes = 2;
    static INLINE F32 read(const uint8_t* source) { return load_fp16(source); }
};

struct BFloat16 {
    static constexpr int kBytes = 2;
    static INLINE F32 read(const uint8_t* source) { return load_bf16(source); }
};

// e4m3 is read as fp16 bits, whose conversion takes subnormals at full speed.
struct Fp8 {
    static constexpr int kBytes = 1;
    static INLINE F32 read(const uint8_t* source) { return load_fp8_over_256(source); }
    static INLINE F32 scale(uint8_t exponent) { return F32(U32{} + (exponent ? exponent << 23 : 1 << 22)); }
};

struct PlainChunk {
    const uint8_t* weights;
    int runs;
    const uint8_t* scales;  // FP8: of the first run and the panel's first output
    int64_t scale_stride;   // to those of the next kRun outputs
};

template <class Format, int Rows>
void add_plain_chunk(const PlainChunk& chunk, const Staged* x, float* totals) {
    constexpr int kColumns = 4 * Rows <= kAccumulators ? 4 : 2;
    constexpr int kVectorBytes = kLanes * Format::kBytes;
    for (int run = 0; run < chunk.runs; ++run) {
        for (int column = 0; column < 4; column += kColumns) {
            F32 sums[Rows][kColumns] = {};
            const uint8_t* source = chunk.weights + (4 * kRun * run + column) * kVectorBytes;
            const float* inputs = x->real.values + run * kRun;
            NO_UNROLL for (int i = 0; i < kRun; ++i, source += 4 * kVectorBytes) {
                UNROLL for (int c = 0; c < kColumns; ++c) {
                    if (c * kVectorBytes % 64 == 0) __builtin_prefetch(source + c * kVectorBytes + 8192);
                    const F32 weights = Format::read(source + c * kVectorBytes);
                    UNROLL for (int r = 0; r < Rows; ++r)
                        sums[r][c] = multiply_add(weights, splat(inputs[r * kBlock + i]), sums[r][c]);
                }
            }
            UNROLL for (int c = 0; c < kColumns; ++c) {
                const int output = (column + c) * kLanes;
                UNROLL for (int r = 0; r < Rows; ++r) {
                    F32 sum = sums[r][c];
                    if constexpr (Format::kBytes == 1)
                        sum =
                            sum * 256.f * Fp8::scale(chunk.scales[output / kRun * chunk.scale_stride + run]);
                    store(totals + r * kBlock + output, load<F32>(totals + r * kBlock + output) + sum);
                }
            }
        }
    }
}

template <class Format, int... Index>
constexpr auto plain_kernels(std::integer_sequence<int, Index...>) {
    return std::array{add_plain_chunk<Format, Index + 1>...};
}

template <class Format>
void multiply_plain(const Matrix& matrix, int64_t block, const Staged* x, int rows, Block* out) {
    static constexpr auto kernels =
        plain_kernels<Format>(std::make_integer_sequence<int, kAccumulators / 2>{});
    constexpr int kRunsPerBlock = kBlock / kRun;
    const int passes = (rows - 1) / int(kernels.size()) + 1, pass = (rows - 1) / passes + 1;
    const int64_t runs = (matrix.inputs + kRun - 1) / kRun;
    for (int panel = 0; panel < kBlock && block * kBlock + panel < matrix.outputs; panel += kPanel) {
        const int64_t output = block * kBlock + panel;
        for (int64_t run = 0; run < runs; run += kRunsPerBlock) {
            const PlainChunk chunk = {
                matrix.weights + (output * runs + run * kPanel) * kRun * Format::kBytes,
                int(runs - run < kRunsPerBlock ? runs - run : kRunsPerBlock),
                matrix.scales ? matrix.scales + output / kRun * runs + run : nullptr,
                runs,
            };
            for (int row = 0; row < rows; row += pass) {
                const int count = rows - row < pass ? rows - row : pass;
                kernels[count - 1](chunk, x + run / kRunsPerBlock * rows + row, out[row].values + panel);
            }
        }
    }
}
