// Any processor: the compiler maps four-lane vectors to SSE2, NEON or scalars.
#include <array>
#include <utility>

#include "tier.h"

namespace dspark {
namespace {

constexpr int kLanes = 4;
constexpr int kAccumulators = 10;
#include "vectors.h"

using Count = int;
INLINE Count shift_count(int bits) { return bits; }
INLINE U32 shift_left(U32 words, Count count) { return words << count; }
INLINE U32 shift_right(U32 words, Count count) { return words >> count; }

INLINE U32 middle_bytes(U32 words) { return (words >> 8) & 0xFFFF; }

INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }

INLINE U32 add_bytes(U32 start, U32 words) {
    const U32 pairs = (words & 0x00FF00FF) + ((words >> 8) & 0x00FF00FF);
    return start + (pairs & 0xFFFF) + (pairs >> 16);
}

INLINE F32 widen_halves(U32 halves) {
    const U32 magnitude = (halves & 0x7FFF) << 13;
    const U32 non_finite = U32(magnitude >= 0x0F800000) & 0x7F800000;
    return F32(U32(F32(magnitude) * 0x1p112f) | non_finite | (halves & 0x8000) << 16);
}

INLINE U32 load_halves(const void* source) {
    typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
    return __builtin_convertvector(load<Halves>(source), U32);
}

INLINE F32 load_bf16(const void* source) { return F32(load_halves(source) << 16); }
INLINE F32 load_fp16(const void* source) { return widen_halves(load_halves(source)); }

INLINE U32 load_bytes(const uint8_t* source) { return U32{source[0], source[1], source[2], source[3]}; }

INLINE F32 load_fp8_over_256(const uint8_t* source) {
    const U32 bytes = load_bytes(source);
    return widen_halves((bytes & 0x7F) << 7 | (bytes & 0x80) << 8);
}

// Read as normal numbers, the two subnormal codes give 0.5 and 0.75, which 2x - 1 puts right.
INLINE F32 lowest_fp4(U32 words) {
    const F32 normal = F32(((words & 7) << 22) + 0x3F000000);
    return F32(U32(smaller(normal, normal + normal - 1.f)) | (words & 8) << 28);
}

INLINE F32 load_spread(const float* source, U32 index) {
    return F32{source[index[0]], source[index[1]], source[index[2]], source[index[3]]};
}

#include "kernels.h"

}  // namespace

constexpr Tier kPortable = make_tier("portable");

}  // namespace dspark
