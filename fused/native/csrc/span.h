// A tier's attention over one span, written once over the vector operations that the including file defines.
//
// Lanes are queries, and keys and values are broadcast. So no sum crosses lanes, and each row of the ring is
// read once for a whole group and block.

// For x < 1. What would come near the slow subnormal numbers is 0, and NaN stays NaN.
INLINE F32 power_of_two(F32 x) {
    const F32 shifted = x + 0x1.8p23f, fraction = x - (shifted - 0x1.8p23f);
    F32 power = splat(1.5252734e-5f);
    for (float term :
         {1.5403530e-4f, 1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, .24022651f, .69314718f, 1.f})
        power = multiply_add(power, fraction, splat(term));
    return x < -100.f ? F32{} : power * F32((U32(shifted) + 127) << 23);
}

INLINE F32 round_to_bf16(F32 x) {
    return x == x ? F32((U32(x) + 0x7FFF + (U32(x) >> 16 & 1)) & 0xFFFF0000) : x;
}

// Prefetches the next tile, a line at a time so that none is dropped. A head's rows lie a page or so apart,
// where the processor's own prefetcher doesn't look.
struct Lookahead {
    const uint8_t* const* head;
    const uint8_t* const* end;
    int64_t head_bytes, byte = 0;

    INLINE void step() {
        if (head == end) return;
        __builtin_prefetch(*head + byte, 0, 2);
        if ((byte += 64) >= head_bytes) byte = 0, ++head;
    }
};

// out [kRows, lanes] = out * kept + left [kRows, terms] x right [terms, lanes]. `kept` may be null, for 0.
struct Product {
    const float* left;
    int64_t row_stride, term_stride;
    const float *right, *kept;
    float* out;
    int64_t terms, lanes;

    template <int Vectors>
    INLINE void columns(int64_t lane, Lookahead& ahead) const {
        F32 sums[kRows][Vectors] = {};
        for (int64_t term = 0; term < terms; ++term) {
            ahead.step();
            UNROLL for (int row = 0; row < kRows; ++row) {
                const F32 factor = splat(left[row * row_stride + term * term_stride]);
                UNROLL for (int v = 0; v < Vectors; ++v) {
                    const F32 other = load<F32>(right + term * lanes + lane + v * kLanes);
                    sums[row][v] = multiply_add(factor, other, sums[row][v]);
                }
            }
        }
        UNROLL for (int row = 0; row < kRows; ++row) {
            UNROLL for (int v = 0; v < Vectors; ++v) {
                float* cell = out + row * lanes + lane + v * kLanes;
                const F32 sum = sums[row][v];
                store(cell,
                      kept ? multiply_add(load<F32>(cell), load<F32>(kept + lane + v * kLanes), sum) : sum);
            }
        }
    }

    INLINE void run(Lookahead& ahead) const {
        int64_t lane = 0;
        for (; lane + 2 * kLanes <= lanes; lane += 2 * kLanes) columns<2>(lane, ahead);
        if (lane < lanes) columns<1>(lane, ahead);
    }
};

INLINE void widen_head(const Ring& ring, const uint8_t* head, int64_t size, float* out) {
    int64_t i = 0;
    for (; i + kLanes <= size; i += kLanes)
        store(out + i, ring.bf16 ? load_bf16(head + 2 * i) : load<F32>(head + 4 * i));
    for (; i < size; ++i)
        store(out + i,
              ring.bf16 ? uint32_t(load<uint16_t>(head + 2 * i)) << 16 : load<uint32_t>(head + 4 * i));
}

// Hides a key from the block rows that it is too far ahead of or behind. `offset` is as `first_offset`.
INLINE void mask(const Span& span, int64_t offset, float* scores) {
    const int64_t first_seeing = (offset - span.rows_ahead) * span.group;
    for (int64_t lane = 0; lane < first_seeing; ++lane) scores[lane] = -__builtin_inff();
    for (int64_t lane = (offset + span.row_window) * span.group; lane < span.lanes; ++lane)
        scores[lane] = -__builtin_inff();
}

// Turns scores [keys, lanes] into weights, and leaves in `kept` what the earlier sums must be scaled by.
INLINE void weigh(const Span& span, bool bf16, float* scores, int keys, float* kept) {
    for (int64_t lane = 0; lane < span.lanes; lane += kLanes) {
        const F32 old_peak = load<F32>(span.peaks + lane);
        F32 peak = old_peak, total = {};
        for (int key = 0; key < keys; ++key)
            peak = larger(load<F32>(scores + key * span.lanes + lane) * span.scale, peak);
        for (int i = 0; i < kLanes; ++i) peak[i] = __builtin_floorf(peak[i]);
        for (int key = 0; key < keys; ++key) {
            float* cell = scores + key * span.lanes + lane;
            F32 weight = power_of_two(load<F32>(cell) * span.scale - peak);
            if (bf16) weight = round_to_bf16(weight);
            store(cell, weight);
            total += weight;
        }
        const F32 share = power_of_two(old_peak - peak);
        store(kept + lane, share);
        store(span.peaks + lane, peak);
        store(span.totals + lane, multiply_add(load<F32>(span.totals + lane), share, total));
    }
}

void attend_span(const Span& given, float* scratch) {
    const Span span = given;  // copies, which the compiler knows that no store changes
    const Ring ring = *span.ring;
    const int64_t size = ring.head_size, width = padded(size), lanes = span.lanes;
    const int64_t count = span.context_rows + span.block_rows, to_value = ring.bytes_to_values();
    Cursor context(ring, span.slot, span.first_position);
    const uint8_t* found[2 * kKeyTile];  // this tile's keys and the next one's
    auto key_at = [&](int64_t index) -> const uint8_t*& { return found[index & (2 * kKeyTile - 1)]; };
    int64_t sought = 0;
    // Past the last key or channel, products work on stale scratch, and nothing reads their results.
    float *heads = scratch, *scores = heads + kKeyTile * width, *kept = scores + kKeyTile * lanes;
    for (int64_t lane = 0; lane < lanes; ++lane) span.peaks[lane] = -__FLT_MAX__, span.totals[lane] = 0;
    __builtin_memset(span.sums, 0, width * lanes * sizeof(float));

    for (int64_t first = 0; first < count; first += kKeyTile) {
        const int keys = count - first < kKeyTile ? count - first : kKeyTile;
        for (; sought < count && sought < first + 2 * kKeyTile; ++sought) {
            const int64_t block_row = sought - span.context_rows;
            key_at(sought) = (block_row < 0 ? context.next() : span.block + block_row * ring.row_bytes()) +
                             span.head * ring.head_bytes();
        }
        const uint8_t *coming[2 * kKeyTile], **end = coming;
        for (int64_t next = first + keys; next < count && next < first + 2 * kKeyTile; ++next)
            *end++ = key_at(next), *end++ = key_at(next) + to_value;
        Lookahead ahead{coming, end, ring.head_bytes()};

        for (int key = 0; key < keys; key += kRows) {
            for (int row = 0; row < kRows && key + row < keys; ++row)
                widen_head(ring, key_at(first + key + row), size, heads + row * width);
            Product scoring{heads, width, 1, span.queries, nullptr, scores + key * lanes, size, lanes};
            scoring.run(ahead);
        }
        for (int key = 0; key < keys; ++key) mask(span, span.first_offset + first + key, scores + key * lanes);
        weigh(span, ring.bf16, scores, keys, kept);

        for (int key = 0; key < keys; ++key)
            widen_head(ring, key_at(first + key) + to_value, ring.value_size, heads + key * width);
        for (int64_t channel = 0; channel < ring.value_size; channel += kRows) {
            Product mixing{heads + channel, 1, width, scores, kept, span.sums + channel * lanes, keys, lanes};
            mixing.run(ahead);
        }
    }
}
