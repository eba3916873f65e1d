// Rounding and norms of single rows.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace dspark {

// The nearest activation, ties to even.
inline float rounded(float x, bool bf16) {
    uint32_t bits;
    std::memcpy(&bits, &x, sizeof bits);
    const uint32_t nearest = x == x ? (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000 : 0x7FC00000;
    if (bf16) std::memcpy(&x, &nearest, sizeof x);
    return x;
}

inline void store_activations(const float* x, int64_t count, bool bf16, uint8_t* out) {
    if (!bf16) return void(std::memcpy(out, x, count * sizeof *x));
    for (int64_t i = 0; i < count; ++i) {
        const float value = rounded(x[i], true);
        uint32_t bits;
        std::memcpy(&bits, &value, sizeof bits);
        reinterpret_cast<uint16_t*>(out)[i] = bits >> 16;
    }
}

// Rounds before and after. `out` may be `x`.
inline void rms_norm(const float* x, const float* gain, float eps, int64_t count, bool bf16, float* out) {
    constexpr int kSums = 16;  // side by side, which lets the compiler use vectors without reordering
    float sums[kSums] = {}, total = 0;
    for (int64_t i = 0; i < count; ++i) out[i] = rounded(x[i], bf16);
    int64_t at = 0;
    for (; at + kSums <= count; at += kSums)
        for (int i = 0; i < kSums; ++i) sums[i] += out[at + i] * out[at + i];
    for (; at < count; ++at) total += out[at] * out[at];
    for (float sum : sums) total += sum;
    const float factor = 1 / std::sqrt(total / count + eps);
    for (int64_t i = 0; i < count; ++i) out[i] = rounded(gain[i] * out[i] * factor, bf16);
}

}  // namespace dspark
