// Vector types and the operations that every tier spells alike. A tier defines kLanes first.

typedef float F32 __attribute__((vector_size(4 * kLanes)));
typedef int32_t I32 __attribute__((vector_size(4 * kLanes)));
typedef uint32_t U32 __attribute__((vector_size(4 * kLanes)));

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#define NO_UNROLL _Pragma("GCC unroll 1")

// Two consecutive states per lane, zero-extended.
struct Pair {
    U32 first, second;
};

template <class Vector>
INLINE Vector load(const void* source) {
    Vector vector;
    __builtin_memcpy(&vector, source, sizeof vector);
    return vector;
}

template <class Vector>
INLINE void store(void* destination, Vector vector) {
    __builtin_memcpy(destination, &vector, sizeof vector);
}

INLINE F32 splat(float value) { return value - F32{}; }
INLINE F32 to_float(I32 values) { return __builtin_convertvector(values, F32); }

// Like the x86 instructions, these give `b` if either is NaN.
INLINE F32 smaller(F32 a, F32 b) { return a < b ? a : b; }
INLINE F32 larger(F32 a, F32 b) { return a > b ? a : b; }

// Lane i takes lane Map::source(i).
template <class Map, class Vector, int... Lane>
INLINE Vector permute(Vector vector, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
    return __builtin_shufflevector(vector, vector, Map::source(Lane)...);
#else
    return __builtin_shuffle(vector, I32{Map::source(Lane)...});
#endif
}

template <class Map, class Vector>
INLINE Vector permute(Vector vector) {
    return permute<Map>(vector, std::make_integer_sequence<int, kLanes>{});
}

INLINE U32 lane_numbers() {
    static constexpr uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load<U32>(numbers);
}
