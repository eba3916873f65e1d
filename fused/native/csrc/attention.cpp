// Makes ring rows, and schedules attention. A context is cut into spans by its length alone, and they are
// joined in order, so a request's bits depend on neither its batch mates nor the threads.
#include "attention.h"

#include <stdexcept>
#include <string>

#include "rows.h"

namespace dspark {
namespace {

constexpr int64_t kShortestSpan = 512, kMostSpans = 16;

int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

// Kept between calls, one per calling thread, and aligned for any vector.
float* scratch(int64_t count) {
    struct alignas(64) Line {
        float values[kPadding];
    };
    thread_local std::vector<Line> buffer;
    if (int64_t(buffer.size()) * kPadding < count) buffer = std::vector<Line>(divide_up(count, kPadding));
    return reinterpret_cast<float*>(buffer.data());
}

void check_index(const char* kind, int64_t index, const char* whole, int64_t count) {
    if (index < 0 || index >= count)
        throw std::invalid_argument(std::string(kind) + " " + std::to_string(index) + " is not one of the " +
                                    whole + "'s " + std::to_string(count));
}

void check_slots(const Ring& ring, const int64_t* slots, int64_t count) {
    for (const int64_t* slot = slots; slot < slots + count; ++slot)
        check_index("slot", *slot, ring.table ? "table" : "ring", ring.table ? ring.owners : ring.slots);
}

void check_pages(const Ring& ring, int64_t slot, int64_t first, int64_t end) {
    for (; first < end; first += ring.window - uint64_t(first) % ring.window)
        check_index("page", ring.entry(slot, first), "pool", ring.slots);
}

// Makes the heads of one position. It works in 2 * head_size floats.
class Rotation {
  public:
    Rotation(const Ring& ring, int64_t position, float* work)
        : ring_(ring), cos_(work), sin_(work + ring.pairs), head_(work + ring.head_size) {
        for (int64_t pair = 0; pair < ring.pairs; ++pair) {
            const float angle = float(position) * ring.frequencies[pair];
            cos_[pair] = std::cos(angle), sin_[pair] = std::sin(angle);
        }
    }

    void norm_and_rotate(const float* head, const float* gain, float eps, float* out) const {
        const int64_t normed = gain ? ring_.value_size : 0;
        if (gain) rms_norm(head, gain, eps, normed, ring_.bf16, out);
        for (int64_t i = normed; i < ring_.head_size; ++i) out[i] = rounded(head[i], ring_.bf16);
        if (ring_.is_latent()) out += ring_.value_size;
        ring_.interleaved ? turn<2>(out, out + 1) : turn<1>(out, out + ring_.pairs);
    }

    void make_ring_row(const float* kv, uint8_t* row) const {
        const int64_t size = ring_.head_size;
        for (int64_t head = 0; head < ring_.kv_heads; ++head, kv += size, row += ring_.head_bytes()) {
            norm_and_rotate(kv, ring_.key_gain, ring_.key_eps, head_);
            store_activations(head_, size, ring_.bf16, row);
            if (ring_.is_latent()) continue;
            const float* values = ring_.own_values ? kv + ring_.kv_heads * size : kv;
            if (ring_.value_gain) rms_norm(values, ring_.value_gain, ring_.value_eps, size, ring_.bf16, head_);
            store_activations(ring_.value_gain ? head_ : values, size, ring_.bf16,
                              row + ring_.bytes_to_values());
        }
    }

  private:
    template <int Stride>
    void turn(float* reals, float* imaginaries) const {
        const bool bf16 = ring_.bf16;
        for (int64_t pair = 0, pairs = ring_.pairs; pair < pairs; ++pair) {
            const float real = reals[Stride * pair], imaginary = imaginaries[Stride * pair];
            reals[Stride * pair] = rounded(real * cos_[pair] - imaginary * sin_[pair], bf16);
            imaginaries[Stride * pair] = rounded(real * sin_[pair] + imaginary * cos_[pair], bf16);
        }
    }

    const Ring& ring_;
    float *const cos_, *const sin_, *const head_;
};

// Every span of every KV head, in order. The last of a head also takes the block. `firsts` finds each head's.
std::vector<Span> list_spans(const Ring& ring, const Attention& call, std::vector<int64_t>& firsts) {
    std::vector<Span> spans;
    for (int64_t request = 0; request < call.batch; ++request) {
        const int64_t end = call.lasts[request] + 1;
        const int64_t count = std::clamp<int64_t>(end - call.starts[request], 0, call.reach);
        if (ring.table) check_pages(ring, call.slots[request], end - count, end);
        const int64_t parts = std::clamp<int64_t>(count / kShortestSpan, 1, kMostSpans);
        const int64_t length = divide_up(count, parts * kKeyTile) * kKeyTile;
        for (int64_t head = 0; head < ring.kv_heads; ++head) {
            firsts.push_back(spans.size());
            int64_t first = end - count;
            do {
                Span& span = spans.emplace_back();
                span.request = request, span.slot = call.slots[request], span.head = head;
                span.first_position = first, span.context_rows = std::min(length, end - first);
                span.first_offset = first - end;
            } while ((first += length) < end);
            spans.back().block_rows = call.depth;
        }
    }
    firsts.push_back(spans.size());
    return spans;
}

// Adds the later spans' softmaxes to the first's. `shares` holds 2 * lanes floats.
void join(const Span* first, const Span* end, int64_t value_size, float* shares) {
    const int64_t lanes = first->lanes;
    for (const Span* span = first + 1; span < end; ++span) {
        for (int64_t lane = 0; lane < lanes; ++lane) {
            const float peak = std::max(first->peaks[lane], span->peaks[lane]);
            const float kept = shares[lane] = std::exp2(first->peaks[lane] - peak);
            const float added = shares[lanes + lane] = std::exp2(span->peaks[lane] - peak);
            first->peaks[lane] = peak;
            first->totals[lane] = first->totals[lane] * kept + span->totals[lane] * added;
        }
        for (int64_t row = 0; row < value_size * lanes; row += lanes)
            for (int64_t lane = 0; lane < lanes; ++lane)
                first->sums[row + lane] =
                    first->sums[row + lane] * shares[lane] + span->sums[row + lane] * shares[lanes + lane];
    }
}

}  // namespace

void store_keys_and_values(const Ring& ring, const float* kv, const int64_t* slots, const int64_t* positions,
                           const int64_t* owners, int64_t rows) {
    check_slots(ring, owners, rows);
    for (int64_t row = 0; ring.table && row < rows; ++row) check_index("page", slots[row], "pool", ring.slots);
    float* work = scratch(2 * ring.head_size);
    for (int64_t row = 0; row < rows; ++row, kv += ring.kv_width()) {
        Rotation(ring, positions[row], work).make_ring_row(kv, ring.row(slots[row], positions[row]));
        if (ring.table) ring.entry(owners[row], positions[row]) = slots[row];
    }
}

void attend(const SpanKernel& kernel, Team team, const Ring& ring, const Attention& call) {
    check_slots(ring, call.slots, call.batch);
    const int64_t size = ring.head_size, width = padded(size), rows = call.batch * call.depth;
    const int64_t group = call.heads / ring.kv_heads, members = call.depth * group;
    const int64_t lanes = divide_up(members, kernel.lanes) * kernel.lanes;
    std::vector<int64_t> firsts;
    std::vector<Span> spans = list_spans(ring, call, firsts);

    const int64_t per_span = padded((2 + width) * lanes), per_head = width * lanes;
    const int64_t per_worker = padded(kKeyTile * (width + lanes) + lanes), kv_heads = firsts.size() - 1;
    float* const work = scratch(team.threads * per_worker + spans.size() * per_span + kv_heads * per_head +
                                rows * 2 * ring.kv_heads * size);
    float* const softmaxes = work + team.threads * per_worker;
    float* const queries = softmaxes + spans.size() * per_span;  // [batch, kv_heads, width, lanes]
    uint8_t* const blocks = reinterpret_cast<uint8_t*>(queries + kv_heads * per_head);
    std::fill_n(queries, kv_heads * per_head, 0.f);
    int64_t keys = 0;
    for (Span& span : spans) {
        span.ring = &ring, span.block = blocks + span.request * call.depth * ring.row_bytes();
        span.group = group, span.scale = call.score_scale;
        span.rows_ahead = call.rows_ahead, span.row_window = call.row_window;
        span.queries = queries + (span.request * ring.kv_heads + span.head) * per_head, span.lanes = lanes;
        span.sums = softmaxes + (&span - spans.data()) * per_span;
        span.peaks = span.sums + per_head, span.totals = span.peaks + lanes;
        keys += span.context_rows + span.block_rows;
    }

    Phase prepare(call.batch, [&](int64_t request, int worker) {
        float* const rotated = work + worker * per_worker;
        for (int64_t offset = 0, row = request * call.depth; offset < call.depth; ++offset, ++row) {
            const Rotation rotation(ring, call.positions[row], rotated + size);
            rotation.make_ring_row(call.kv + row * ring.kv_width(), blocks + row * ring.row_bytes());
            for (int64_t head = 0; head < call.heads; ++head) {
                const float* query = call.queries + (row * call.heads + head) * size;
                rotation.norm_and_rotate(query, call.query_gain, call.query_eps, rotated);
                float* lane = queries + (request * ring.kv_heads + head / group) * per_head + offset * group +
                              head % group;
                for (int64_t channel = 0; channel < size; ++channel) lane[channel * lanes] = rotated[channel];
            }
        }
    });
    Phase weigh(spans.size(),
                [&](int64_t span, int worker) { kernel.run(spans[span], work + worker * per_worker); });
    Phase finish(kv_heads, [&](int64_t item, int worker) {
        const Span& span = spans[firsts[item]];
        float* const result = work + worker * per_worker;
        join(&span, spans.data() + firsts[item + 1], ring.value_size, result);
        for (int64_t lane = 0; lane < members; ++lane) {
            const int64_t row = span.request * call.depth + lane / group,
                          head = span.head * group + lane % group;
            float total = span.totals[lane];
            if (call.sinks) total += std::exp2(call.sinks[head] * float(M_LOG2E) - span.peaks[lane]);
            for (int64_t channel = 0; channel < ring.value_size; ++channel)
                result[channel] = span.sums[channel * lanes + lane] / total * call.value_scale;
            store_activations(result, ring.value_size, ring.bf16,
                              call.out + (row * call.heads + head) * ring.bytes(ring.value_size));
        }
    });
    team.sized_for(2 * keys * size * lanes).run(prepare, weigh, finish);
}

}  // namespace dspark
