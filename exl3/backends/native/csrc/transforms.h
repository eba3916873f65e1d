// What happens to a block of activations between products.

void widen(const void* source, Kind kind, int count, Block& out) {
    if (kind == Kind::Float32) {
        __builtin_memcpy(out.values, source, 4 * count);
        __builtin_memset(out.values + count, 0, 4 * (kBlock - count));
        return;
    }
    uint16_t halves[kBlock] = {};
    __builtin_memcpy(halves, source, 2 * count);
    for (int i = 0; i < kBlock; i += kLanes)
        store(out.values + i, kind == Kind::Float16 ? load_fp16(halves + i) : load_bf16(halves + i));
}

template <int Stride>
struct Partner {
    static constexpr int source(int lane) { return lane ^ Stride; }
};

template <int Stride = 1>
INLINE F32 butterflies_within(F32 x) {
    if constexpr (Stride < kLanes) {
        const U32 sign = U32((lane_numbers() & Stride) != 0) << 31;
        return butterflies_within<2 * Stride>(permute<Partner<Stride>>(x) + F32(U32(x) ^ sign));
    }
    return x;
}

void hadamard(Block& block) {
    constexpr int kVectors = kBlock / kLanes;
    constexpr float kOrthonormal = 0.08838834764831845f;  // 1 / sqrt(128)
    F32 x[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v)
        x[v] = butterflies_within(load<F32>(block.values + v * kLanes) * kOrthonormal);
    UNROLL for (int stride = 1; stride < kVectors; stride *= 2) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
            if (v & stride) continue;
            const F32 a = x[v], b = x[v + stride];
            x[v] = a + b;
            x[v + stride] = a - b;
        }
    }
    UNROLL for (int v = 0; v < kVectors; ++v)
        store(block.values + v * kLanes, x[v]);
}

constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

// Within two ulps on [-87, 87], and constant beyond.
INLINE F32 exponential(F32 x) {
    x = smaller(larger(x, splat(-87)), splat(87));
    const F32 rounded = x * 1.44269504f + kRounder;
    const F32 power = rounded - kRounder;
    const F32 rest = x - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2, in an exact and a small part
    F32 series = splat(1.f / 5040);
    for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
        series = multiply_add(series, rest, splat(term));
    return F32(U32(series) + (U32(rounded) << 23));
}

void swiglu(Block& gate, const Block& up, float limit) {
    for (int i = 0; i < kBlock; i += kLanes) {
        const F32 raw_gate = load<F32>(gate.values + i), raw_up = load<F32>(up.values + i);
        const F32 g = smaller(raw_gate, splat(limit));
        const F32 u = larger(smaller(raw_up, splat(limit)), splat(-limit));
        const F32 silu = g < -87.f ? F32{} : g / (1.f + exponential(-g));
        const F32 poison = raw_gate * 0.f + raw_up * 0.f;  // the clamps must not hide NaN or infinity
        store(gate.values + i, silu * u + poison);
    }
}
