// Grouped-query attention over a ring. `reference/grouped_attention.py` defines the results.
#pragma once

#include <cstdint>

#include "../../../exl3/backends/native/csrc/team.h"

namespace dspark {

constexpr int kKeyTile = 32;  // keys between two updates of the running softmax
constexpr int kPadding = 16;  // every tier's lanes, and its products' rows, divide this

constexpr int64_t padded(int64_t count) { return (count + kPadding - 1) / kPadding * kPadding; }

// One layer's ring [slots, window, row], and how its rows are made. A latent's values are the first
// `value_size` channels of its keys. Otherwise the two sizes are equal, and a row's values follow its keys.
// With a table, as in `Listing`, it is a pool: `slots` counts its pages, and `window` is a page's rows.
struct Ring {
    uint8_t* cells;
    int32_t* table;  // [owners, entries], or null
    const float *key_gain, *value_gain, *frequencies;  // values may have no gain
    long long slots, window, owners, entries, kv_heads, head_size, value_size, pairs;
    int bf16, interleaved, own_values;  // the last: they have a projection of their own
    float key_eps, value_eps;

    bool is_latent() const { return value_size < head_size; }
    int64_t bytes(int64_t channels) const { return channels * (bf16 ? 2 : 4); }
    int64_t head_bytes() const { return bytes(head_size); }
    int64_t bytes_to_values() const { return is_latent() ? 0 : kv_heads * head_bytes(); }
    int64_t row_bytes() const { return kv_heads * head_bytes() + bytes_to_values(); }
    int64_t kv_width() const { return (own_values ? 2 : 1) * kv_heads * head_size; }
    uint8_t* row(int64_t slot, int64_t position) const {
        return cells + (slot * window + (position % window + window) % window) * row_bytes();
    }
    int32_t& entry(int64_t owner, int64_t position) const {
        return table[owner * entries + uint64_t(position) / window % entries];
    }
};

// Walks over a slot's rows in order of position, so that only a new page costs a division.
class Cursor {
  public:
    Cursor(const Ring& ring, int64_t slot, int64_t position) : ring_(ring), slot_(slot), position_(position) {}

    const uint8_t* next() {
        if (row_ == end_) {
            const int64_t page = ring_.table ? ring_.entry(slot_, position_) : slot_;
            row_ = ring_.row(page, position_);
            end_ = ring_.cells + (page + 1) * ring_.window * ring_.row_bytes();
        }
        ++position_, row_ += ring_.row_bytes();
        return row_ - ring_.row_bytes();
    }

  private:
    const Ring& ring_;
    int64_t slot_, position_;
    const uint8_t *row_ = nullptr, *end_ = nullptr;
};

struct Attention {
    const float *queries, *kv, *query_gain, *sinks;  // the last two may be null
    const int64_t *slots, *starts, *lasts, *positions;
    uint8_t* out;
    long long batch, depth, heads, reach, rows_ahead, row_window;  // as in `AttentionSizes`
    float query_eps, score_scale, value_scale;
};

// A stretch of one request's keys, for the queries of one KV head. Query q is of block row q / group.
struct Span {
    const Ring* ring;
    int64_t request, slot, head, first_position, context_rows;
    const uint8_t* block;  // its rows are laid out as the ring's, and follow the context's
    int64_t block_rows, group;
    int64_t first_offset;  // its first key's position, less that of the block's first row
    int64_t rows_ahead, row_window;
    const float* queries;  // [head_size, lanes]
    int64_t lanes;
    float scale;  // from a product to a base-2 score

    // Its softmax. Weights are 2^(score - peak), and peaks are whole numbers.
    float *peaks, *totals;  // [lanes]
    float* sums;            // [padded(value_size), lanes]
};

struct SpanKernel {
    int lanes;  // per vector
    // `scratch` holds kKeyTile * (padded(head_size) + lanes) + lanes floats, for the span's lanes.
    void (*run)(const Span& span, float* scratch);
};
const SpanKernel& span_kernel(int tier);

// Both throw std::invalid_argument for a slot or a page out of range.
void store_keys_and_values(const Ring& ring, const float* kv, const int64_t* slots, const int64_t* positions,
                           const int64_t* owners, int64_t rows);
void attend(const SpanKernel& kernel, Team team, const Ring& ring, const Attention& call);

}  // namespace dspark
