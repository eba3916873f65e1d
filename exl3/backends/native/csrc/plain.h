// Products with FP8, FP4 and dense weights, which are stored as [panel][input][output within the panel].
// An FP4 element is a 32-bit word of eight inputs.

constexpr int kRun = 32;  // inputs are padded to this, the number that share an FP8 or FP4 scale

struct PlainChunk {
    const uint8_t* weights;
    int runs;
    const uint8_t* scales;  // of the first run and the panel's first output
    int64_t scale_stride;   // FP8: to those of the next kRun outputs
};

// A format's element has kBytes and holds kInputs. `scaled` finishes the sums of a run's vector of outputs.
template <int Bytes>
struct Unscaled {
    static constexpr int kBytes = Bytes, kInputs = 1;
    static const uint8_t* scales_at(const Matrix&, int64_t, int64_t, int64_t) { return nullptr; }
    static INLINE F32 scaled(F32 sums, const PlainChunk&, int, int) { return sums; }
};

struct Float32 : Unscaled<4> {
    static INLINE F32 read(const uint8_t* source, int) { return load<F32>(source); }
};

struct Float16 : Unscaled<2> {
    static INLINE F32 read(const uint8_t* source, int) { return load_fp16(source); }
};

struct BFloat16 : Unscaled<2> {
    static INLINE F32 read(const uint8_t* source, int) { return load_bf16(source); }
};

// e4m3 is read as fp16 bits, whose conversion takes subnormals at full speed.
struct Fp8 {
    static constexpr int kBytes = 1, kInputs = 1;
    static INLINE F32 read(const uint8_t* source, int) { return load_fp8_over_256(source); }
    static const uint8_t* scales_at(const Matrix& matrix, int64_t output, int64_t run, int64_t runs) {
        return matrix.scales + output / kRun * runs + run;
    }
    static INLINE F32 scaled(F32 sums, const PlainChunk& chunk, int output, int run) {
        const uint8_t exponent = chunk.scales[output / kRun * chunk.scale_stride + run];
        return sums * 256.f * F32(U32{} + (exponent ? exponent << 23 : 1 << 22));
    }
};

// Its scales are stored as [panel][run][output within the panel].
struct Fp4 {
    static constexpr int kBytes = 4, kInputs = 8;
    static INLINE F32 read(const uint8_t* source, int input) {
        return lowest_fp4(load<U32>(source) >> 4 * input);
    }
    static const uint8_t* scales_at(const Matrix& matrix, int64_t output, int64_t run, int64_t runs) {
        return matrix.scales + output * runs + run * kPanel;
    }
    static INLINE F32 scaled(F32 sums, const PlainChunk& chunk, int output, int run) {
        const uint8_t* source = chunk.scales + run * kPanel + output;
        if (output == 0) __builtin_prefetch(source + 1024);
        return sums * larger(F32(load_bytes(source) << 23), splat(0x1p-127f));
    }
};

template <class Format, int Rows>
void add_plain_chunk(const PlainChunk& chunk, const Staged* x, float* totals) {
    constexpr int kColumns = 4 * Rows <= kAccumulators ? 4 : 2;
    constexpr int kVectorBytes = kLanes * Format::kBytes, kElements = kRun / Format::kInputs;
    for (int run = 0; run < chunk.runs; ++run) {
        for (int column = 0; column < 4; column += kColumns) {
            F32 sums[Rows][kColumns] = {};
            const uint8_t* source = chunk.weights + (4 * kElements * run + column) * kVectorBytes;
            const float* inputs = x->real.values + run * kRun;
            NO_UNROLL for (int i = 0; i < kRun; i += Format::kInputs, source += 4 * kVectorBytes) {
                UNROLL for (int j = 0; j < Format::kInputs; ++j) {
                    UNROLL for (int c = 0; c < kColumns; ++c) {
                        const uint8_t* vector = source + c * kVectorBytes;
                        if (j == 0 && c * kVectorBytes % 64 == 0) __builtin_prefetch(vector + 8192);
                        const F32 weights = Format::read(vector, j);
                        UNROLL for (int r = 0; r < Rows; ++r)
                            sums[r][c] = multiply_add(weights, splat(inputs[r * kBlock + i + j]), sums[r][c]);
                    }
                }
            }
            UNROLL for (int c = 0; c < kColumns; ++c) {
                const int output = (column + c) * kLanes;
                F32 scaled[Rows];  // before any store, which might alias the scales
                UNROLL for (int r = 0; r < Rows; ++r)
                    scaled[r] = Format::scaled(sums[r][c], chunk, output, run);
                UNROLL for (int r = 0; r < Rows; ++r)
                    store(totals + r * kBlock + output, load<F32>(totals + r * kBlock + output) + scaled[r]);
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
                matrix.weights + (output * runs + run * kPanel) * (kRun / Format::kInputs * Format::kBytes),
                int(runs - run < kRunsPerBlock ? runs - run : kRunsPerBlock),
                Format::scales_at(matrix, output, run, runs),
                runs,
            };
            for (int row = 0; row < rows; row += pass) {
                const int count = rows - row < pass ? rows - row : pass;
                kernels[count - 1](chunk, x + run / kRunsPerBlock * rows + row, out[row].values + panel);
            }
        }
    }
}
