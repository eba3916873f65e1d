// AVX-512 with BW, VL and VNNI: Cascade Lake, Zen 4 and later.
#ifdef __x86_64__
#ifndef __clang__
// GCC 12 warns about its own intrinsics.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include <array>
#include <utility>

#include "tier.h"

// Only after the includes, so that no inline library function is compiled for this tier.
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512bw,avx512vl,avx512vnni"))), apply_to = function)
#else
#pragma GCC target("avx512bw,avx512vl,avx512vnni,fma")
#endif

namespace dspark {
namespace {

constexpr int kLanes = 16;
constexpr int kAccumulators = 20;
#include "vectors.h"

using Int = __m512i;
using Count = Int;
INLINE Count shift_count(int bits) { return _mm512_set1_epi32(bits); }
INLINE U32 shift_left(U32 words, Count count) { return U32(_mm512_sllv_epi32(Int(words), count)); }
INLINE U32 shift_right(U32 words, Count count) { return U32(_mm512_srlv_epi32(Int(words), count)); }

INLINE U32 middle_bytes(U32 words) {
    return U32(_mm512_shuffle_epi8(Int(words), Int(0x80800201 + lane_numbers() % 4 * 0x0404)));
}

INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

INLINE U32 add_bytes(U32 start, U32 words) {
    return U32(_mm512_dpbusd_epi32(Int(start), Int(words), _mm512_set1_epi8(1)));
}

INLINE F32 load_bf16(const void* source) {
    return F32(U32(_mm512_cvtepu16_epi32(load<__m256i>(source))) << 16);
}
INLINE F32 load_fp16(const void* source) { return _mm512_cvtph_ps(load<__m256i>(source)); }

INLINE F32 load_fp8_over_256(const uint8_t* source) {
    const __m256i extended = _mm256_cvtepi8_epi16(load<__m128i>(source));
    return _mm512_cvtph_ps(_mm256_slli_epi16(extended, 7) & _mm256_set1_epi16(~0x4000));
}

INLINE U32 load_bytes(const uint8_t* source) { return U32(_mm512_cvtepu8_epi32(load<__m128i>(source))); }

INLINE F32 lowest_fp4(U32 words) {
    const F32 values = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.f, -0.5, -1, -1.5, -2, -3, -4, -6};
    return _mm512_permutexvar_ps(Int(words), values);
}

INLINE F32 load_spread(const float* source, U32 index) {
    return _mm512_permutexvar_ps(Int(index), load<F32>(source));
}

#define INTEGER_PRODUCTS
constexpr Kind kIntegerKind = Kind::Mul1Integer;

// A vector of pairs of a block's levels: neighbours, the earlier one in the high half.
INLINE U32 pair_levels(const int16_t* levels, int pair) {
    const U32 pairs = load<U32>(levels + 2 * pair);
    return pairs << 16 | pairs >> 16;
}

// Against zero, dbsad writes a word's byte sum to both its halves, so a mask interleaves two of them.
INLINE U32 paired_byte_sums(const Pair& pair, uint32_t multiplier) {
    const Int first = Int(pair.first * multiplier), second = Int(pair.second * multiplier);
    return U32(_mm512_mask_dbsad_epu8(_mm512_dbsad_epu8(second, Int{}, 0), 0xAAAAAAAA, first, Int{}, 0));
}

INLINE U32 add_pair_products(U32 sums, U32 pairs, int32_t pair) {
    return U32(_mm512_dpwssd_epi32(Int(sums), Int(pairs), _mm512_set1_epi32(pair)));
}

#include "kernels.h"

}  // namespace

constexpr Tier kAvx512 = make_tier("avx512");

}  // namespace dspark

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
