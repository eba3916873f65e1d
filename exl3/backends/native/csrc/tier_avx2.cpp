// AVX2 with FMA and F16C.
#ifdef __x86_64__
#include <immintrin.h>

#include <array>
#include <utility>

#include "tier.h"

// Only after the includes, so that no inline library function is compiled for this tier.
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

namespace dspark {
namespace {

constexpr int kLanes = 8;
constexpr int kAccumulators = 10;
#include "vectors.h"

using Int = __m256i;
using Count = Int;
INLINE Count shift_count(int bits) { return _mm256_set1_epi32(bits); }
INLINE U32 shift_left(U32 words, Count count) { return U32(_mm256_sllv_epi32(Int(words), count)); }
INLINE U32 shift_right(U32 words, Count count) { return U32(_mm256_srlv_epi32(Int(words), count)); }

INLINE U32 middle_bytes(U32 words) {
    return U32(_mm256_shuffle_epi8(Int(words), Int(0x80800201 + lane_numbers() % 4 * 0x0404)));
}

INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

INLINE Int add_byte_pairs(Int words) { return _mm256_maddubs_epi16(words, _mm256_set1_epi8(1)); }

INLINE U32 add_bytes(U32 start, U32 words) {
    return start + U32(_mm256_madd_epi16(add_byte_pairs(Int(words)), _mm256_set1_epi16(1)));
}

INLINE F32 load_bf16(const void* source) {
    return F32(U32(_mm256_cvtepu16_epi32(load<__m128i>(source))) << 16);
}
INLINE F32 load_fp16(const void* source) { return _mm256_cvtph_ps(load<__m128i>(source)); }

INLINE F32 load_fp8_over_256(const uint8_t* source) {
    const __m128i extended = _mm_cvtepi8_epi16(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source)));
    return _mm256_cvtph_ps(_mm_slli_epi16(extended, 7) & _mm_set1_epi16(~0x4000));
}

INLINE U32 load_bytes(const uint8_t* source) {
    return U32(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source))));
}

// The last step sets the sign and flips the three bits below it, which the table has flipped already.
INLINE F32 lowest_fp4(U32 words) {
    const U32 table = U32(F32{0, 0.5, 1, 1.5, 2, 3, 4, 6}) ^ lane_numbers() << 28;
    return F32(U32(_mm256_permutevar8x32_epi32(Int(table), Int(words))) ^ words << 28);
}

INLINE F32 load_spread(const float* source, U32 index) {
    return _mm256_permutevar8x32_ps(load<F32>(source), Int(index));
}

#define INTEGER_PRODUCTS
#define HALFWORD_LANES
constexpr Kind kIntegerKind = Kind::Mul1Halfwords;

// A vector of pairs of a block's levels, in the order of byte_sums.h.
INLINE U32 pair_levels(const int16_t* levels, int pair) {
    const int16_t* low = levels + pair / 16 * 32 + pair % 16;
    return U32(_mm256_cvtepu16_epi32(load<__m128i>(low))) |
           U32(_mm256_cvtepu16_epi32(load<__m128i>(low + 16))) << 16;
}

#include "kernels.h"

}  // namespace

constexpr Tier kAvx2 = make_tier("avx2");

}  // namespace dspark

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
