// The span kernel for each instruction set, in the order of the products' tiers.
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <array>
#include <utility>

#include "attention.h"

// Only after the includes, so that no inline library function is compiled for a tier.
#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features) \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

namespace dspark {
namespace {

namespace portable {
constexpr int kLanes = 4, kRows = 4;
#include "../../../exl3/backends/native/csrc/vectors.h"
INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }
INLINE F32 load_bf16(const void* source) {
    typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
    return F32(__builtin_convertvector(load<Halves>(source), U32) << 16);
}
#include "span.h"
}  // namespace portable

#ifdef __x86_64__
BEGIN_TARGET("avx2,fma")
namespace avx2 {
constexpr int kLanes = 8, kRows = 4;
#include "../../../exl3/backends/native/csrc/vectors.h"
INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
INLINE F32 load_bf16(const void* source) {
    return F32(U32(_mm256_cvtepu16_epi32(load<__m128i>(source))) << 16);
}
#include "span.h"
}  // namespace avx2
END_TARGET

BEGIN_TARGET("avx512bw,avx512vl,fma")
namespace avx512 {
constexpr int kLanes = 16, kRows = 8;
#include "../../../exl3/backends/native/csrc/vectors.h"
INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
INLINE F32 load_bf16(const void* source) {
    return F32(U32(_mm512_maskz_cvtepu16_epi32(-1, load<__m256i>(source))) << 16);
}
#include "span.h"
}  // namespace avx512
END_TARGET
#endif

}  // namespace

const SpanKernel& span_kernel(int tier) {
    static const std::vector<SpanKernel> kernels = {
        {portable::kLanes, portable::attend_span},
#ifdef __x86_64__
        {avx2::kLanes, avx2::attend_span},
        {avx512::kLanes, avx512::attend_span},
#endif
    };
    return kernels.at(tier);
}

}  // namespace dspark
