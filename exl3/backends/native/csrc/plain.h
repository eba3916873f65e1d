// Products with codes and dense weights, which are stored as [panel][element][output within the panel].
//
// Inputs go in runs of a format's kRun, to which they are padded, and which never span two scales. A format
// finds a panel's scales for a run (`scales_at`), prepares a vector of outputs for it (`offset`), decodes an
// input's weights (`read`), and finishes the run's sums (`scaled`).

constexpr int kShortestRun = 16;

// A panel of outputs by a block of inputs.
struct PlainChunk {
    const uint8_t* weights;
    int runs;
    int64_t all_runs;  // of a whole row
    float factor;
    const uint8_t* scales[kBlock / kShortestRun];  // by run, at the panel's first output
};

template <class Format, int Rows>
void add_plain_chunk(const PlainChunk& chunk, const Staged* x, float* totals) {
    constexpr int kColumns = 4 * Rows <= kAccumulators ? 4 : 2;
    constexpr int kRun = Format::kRun;
    constexpr int kVectorBytes = kLanes * Format::kBytes, kElements = kRun / Format::kInputs;
    for (int run = 0; run < chunk.runs; ++run) {
        for (int column = 0; column < 4; column += kColumns) {
            F32 sums[Rows][kColumns] = {}, offsets[kColumns];
            UNROLL for (int c = 0; c < kColumns; ++c)
                offsets[c] = Format::offset(chunk, (column + c) * kLanes, run);
            const uint8_t* source = chunk.weights + (4 * kElements * run + column) * kVectorBytes;
            const float* inputs = x->real.values + run * kRun;
            NO_UNROLL for (int i = 0; i < kRun; i += Format::kInputs, source += 4 * kVectorBytes) {
                UNROLL for (int j = 0; j < Format::kInputs; ++j) {
                    UNROLL for (int c = 0; c < kColumns; ++c) {
                        const uint8_t* vector = source + c * kVectorBytes;
                        if (j == 0 && c * kVectorBytes % 64 == 0) __builtin_prefetch(vector + 8192);
                        const F32 weights = Format::read(vector, j, offsets[c]);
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
    constexpr int kRun = Format::kRun, kRunsPerBlock = kBlock / kRun;
    const int passes = (rows - 1) / int(kernels.size()) + 1, pass = (rows - 1) / passes + 1;
    const int64_t runs = (matrix.inputs + kRun - 1) / kRun;
    for (int panel = 0; panel < kBlock && block * kBlock + panel < matrix.outputs; panel += kPanel) {
        const int64_t output = block * kBlock + panel;
        for (int64_t run = 0; run < runs; run += kRunsPerBlock) {
            PlainChunk chunk = {
                matrix.weights + (output * runs + run * kPanel) * (kRun / Format::kInputs * Format::kBytes),
                int(runs - run < kRunsPerBlock ? runs - run : kRunsPerBlock),
                runs,
                float(matrix.factor),
                {},
            };
            for (int i = 0; i < chunk.runs; ++i)
                chunk.scales[i] = Format::scales_at(matrix, output, run + i, runs);
            for (int row = 0; row < rows; row += pass) {
                const int count = rows - row < pass ? rows - row : pass;
                kernels[count - 1](chunk, x + run / kRunsPerBlock * rows + row, out[row].values + panel);
            }
        }
    }
}
