// How each format of plain.h is decoded. Scales are stored as [panel][group][output within the panel], but
// for Fp8's.

// What a format gets unless it says otherwise.
template <int Bytes, int Inputs = 1>
struct Plain {
    static constexpr int kBytes = Bytes, kInputs = Inputs;  // of an element
    static constexpr int kRun = 32;
    static const uint8_t* scales_at(const Matrix&, int64_t, int64_t, int64_t) { return nullptr; }
    static INLINE F32 offset(const PlainChunk&, int, int) { return F32{}; }
    static INLINE F32 scaled(F32 sums, const PlainChunk&, int, int) { return sums; }
};

struct Float32 : Plain<4> {
    static INLINE F32 read(const uint8_t* source, int, F32) { return load<F32>(source); }
};

struct Float16 : Plain<2> {
    static INLINE F32 read(const uint8_t* source, int, F32) { return load_fp16(source); }
};

struct BFloat16 : Plain<2> {
    static INLINE F32 read(const uint8_t* source, int, F32) { return load_bf16(source); }
};

// e4m3 is read as fp16 bits, whose conversion takes subnormals at full speed. The exponents are stored as
// [outputs / kRun][run].
struct Fp8 : Plain<1> {
    static INLINE F32 read(const uint8_t* source, int, F32) { return load_fp8_over_256(source); }
    static const uint8_t* scales_at(const Matrix& matrix, int64_t output, int64_t run, int64_t runs) {
        return matrix.scales + output / kRun * runs + run;
    }
    static INLINE F32 scaled(F32 sums, const PlainChunk& chunk, int output, int run) {
        const uint8_t exponent = chunk.scales[run][output / kRun * chunk.all_runs];
        return sums * 256.f * F32(U32{} + (exponent ? exponent << 23 : 1 << 22));
    }
};

struct Fp4 : Plain<4, 8> {
    static INLINE F32 read(const uint8_t* source, int input, F32) {
        return lowest_fp4(load<U32>(source) >> 4 * input);
    }
    static const uint8_t* scales_at(const Matrix& matrix, int64_t output, int64_t run, int64_t runs) {
        return matrix.scales + output * runs + run * kPanel;
    }
    static INLINE const uint8_t* scale_bytes(const PlainChunk& chunk, int output, int run) {
        if (output == 0) __builtin_prefetch(chunk.scales[run] + 1024);
        return chunk.scales[run] + output;
    }
    static INLINE F32 scaled(F32 sums, const PlainChunk& chunk, int output, int run) {
        return sums * larger(F32(load_bytes(scale_bytes(chunk, output, run)) << 23), splat(0x1p-127f));
    }
};

struct NvFp4 : Fp4 {
    static constexpr int kRun = 16;
    static INLINE F32 scaled(F32 sums, const PlainChunk& chunk, int output, int run) {
        return sums * (load_fp8_over_256(scale_bytes(chunk, output, run)) * (256.f * chunk.factor));
    }
};

// A group has the word of ScaledMatrix.scale_words.
template <int Bytes, int Inputs>
struct WordScaled : Plain<Bytes, Inputs> {
    static const uint8_t* scales_at(const Matrix& matrix, int64_t output, int64_t run, int64_t runs) {
        const uint32_t group_runs = matrix.group / Plain<Bytes, Inputs>::kRun;
        const uint32_t groups = (uint32_t(runs) + group_runs - 1) / group_runs;
        return matrix.scales + 4 * (output * groups + uint32_t(run) / group_runs * int64_t(kPanel));
    }
    static INLINE U32 words(const PlainChunk& chunk, int output, int run) {
        const uint8_t* source = chunk.scales[run] + 4 * output;
        __builtin_prefetch(source + 1024);
        return load<U32>(source);
    }
};

struct ScaledFp8 : WordScaled<1, 1> {
    static INLINE F32 read(const uint8_t* source, int, F32) { return load_fp8_over_256(source); }
    static INLINE F32 scaled(F32 sums, const PlainChunk& chunk, int output, int run) {
        return sums * (256.f * F32(words(chunk, output, run)));
    }
};

template <int Bits>
struct Integers : WordScaled<4, 32 / Bits> {
    using WordScaled<4, 32 / Bits>::words;
    static constexpr uint32_t kMask = (1u << Bits) - 1;
    static INLINE F32 offset(const PlainChunk& chunk, int output, int run) {
        return to_float(-I32(words(chunk, output, run) & kMask));
    }
    // A code is converted where it lies, and the exact multiply-add that takes off the zero brings it down.
    static INLINE F32 read(const uint8_t* source, int input, F32 offset) {
        const int shift = Bits * input;
        if (shift == 32 - Bits) return to_float(I32(load<U32>(source) >> shift)) + offset;
        const F32 code = to_float(I32(load<U32>(source) & (kMask << shift)));
        return multiply_add(code, splat(1.f / float(1u << shift)), offset);
    }
    static INLINE F32 scaled(F32 sums, const PlainChunk& chunk, int output, int run) {
        return sums * F32(words(chunk, output, run) & ~kMask);
    }
};
