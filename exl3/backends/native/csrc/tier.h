// What the instruction-set tiers implement, and the data they share with the code that schedules them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace dspark {

constexpr int kBlock = 128;  // channels per Hadamard transform, and the unit of work on both sides

constexpr int64_t count_blocks(int64_t channels) { return (channels + kBlock - 1) / kBlock; }

// The values of Kind and the fields of Matrix are mirrored in packing.py, which describes the layouts.
enum class Kind : long long {
    Float32,
    Float16,
    BFloat16,
    Fp8,
    Fp4,
    NvFp4,
    ScaledFp8,
    Int4,
    Int8,
    ThreeInst,
    Mcg,
    Mul1,
    Mul1Integer,    // AVX-512's integer products
    Mul1Halfwords,  // AVX2's, which have a layout of their own
};

struct Matrix {
    Kind kind;
    int64_t inputs, outputs;  // true sizes
    int64_t half_bits;        // EXL3: twice the bits per weight
    const uint8_t* weights;
    const uint8_t* scales;             // of codes
    const uint16_t *suh, *svh, *bias;  // EXL3, as fp16; bias may be null
    int64_t group;                     // inputs that share a scale word
    double factor;                     // NVFP4's global scale

    bool is_trellis() const { return kind >= Kind::ThreeInst; }
};

struct alignas(64) Block {
    float values[kBlock];
};

// One block of one input row, ready to multiply. Arrays of them are indexed [block][row].
union Staged {
    Block real;
    struct {
        int32_t pairs[kBlock / 2];  // two int16 activations each, as the tier's pair_levels orders them
        int32_t start;              // the codebook's offset times the sum of the activations
        float scale;                // from an integer sum to an output
    } integer;
};

// One Viterbi step: every node keeps the cheapest of the states that lead into it.
struct Relaxation {
    const float* values;  // the codebook, as [node / kNodeRun][dropped bits][node % kNodeRun]
    const float* before;  // cost by the state's top 16 - new_bits bits; readable 16 floats past its end
    float* after;         // cost by the state's low 16 - dropped_bits bits
    int new_bits, dropped_bits;
    float target;
};
constexpr int kNodeRun = 64;

struct Tier {
    const char* name;
    int lanes;  // 32-bit lanes per vector, which fixes the packed layout
    // Widens up to kBlock activations of a float kind, and fills the rest with zeros.
    void (*widen)(const void* source, Kind kind, int count, Block& out);
    // Applies the matrix's input transform to one block of a row.
    void (*stage)(const Matrix& matrix, int64_t block, const Block& x, Staged& out);
    // Computes one block of outputs for each row.
    void (*multiply)(const Matrix& matrix, int64_t block, const Staged* x, int rows, Block* out);
    // Leaves the expert's activation in `gate`.
    void (*swiglu)(Block& gate, const Block& up, float limit);
    void (*relax)(const Relaxation& step);
};

extern const Tier kPortable;
#ifdef __x86_64__
extern const Tier kAvx2, kAvx512;
#endif

}  // namespace dspark
