// Schedules linears and expert banks. An item of work is a block of outputs over all inputs, so no sum is
// ever split between threads.
#include <cstring>
#include <stdexcept>
#include <string>

#include "operations.h"

namespace dspark {
namespace {

constexpr int64_t kRowsAtOnce = 128;  // bounds the scratch memory

// Kept between calls, one per calling thread and type.
template <class T>
T* scratch(size_t count) {
    thread_local std::vector<T> buffer;
    if (buffer.size() < count) buffer = std::vector<T>(count);
    return buffer.data();
}

int channels_in(int64_t block, int64_t channels) {
    return int(std::min<int64_t>(kBlock, channels - block * kBlock));
}

// Decoding a weight costs about as much as four more rows.
int64_t cost(int64_t weights, int64_t rows) { return weights * (rows + 4); }

// Fills out[block * stride] from the matrix's inputs, which start at element `first` of x.
void stage_row(const Tier& tier, const Matrix& matrix, const Activations& x, int64_t first, Staged* out,
               int stride) {
    const int64_t bytes = x.kind == Kind::Float32 ? 4 : 2;
    for (int64_t block = 0; block < count_blocks(matrix.inputs); ++block) {
        Block values;
        tier.widen(x.data + (first + block * kBlock) * bytes, x.kind, channels_in(block, matrix.inputs),
                   values);
        tier.stage(matrix, block, values, out[block * stride]);
    }
}

struct Slot {
    int64_t expert, row;
    float weight;
};

// One expert with all the rows that chose it.
struct Visit {
    const Expert* expert;
    const Slot* slots;
    int rows;
    Staged *gate_in, *up_in, *down_in;
};

// Sorted by expert, with the shared one last: the order in which a row's terms are added.
std::vector<Slot> list_slots(const Bank& bank, const Routing& routing, int64_t first_row, int64_t end_row) {
    std::vector<Slot> slots;
    slots.reserve((end_row - first_row) * (routing.top_k + 1));
    for (int64_t row = first_row; row < end_row; ++row) {
        for (int64_t i = row * routing.top_k; i < (row + 1) * routing.top_k; ++i) {
            const int64_t id = routing.ids[i];
            if (id < 0 || id >= bank.routed)
                throw std::invalid_argument("row " + std::to_string(row) + " chose expert " +
                                            std::to_string(id) + ", but the bank has " +
                                            std::to_string(bank.routed));
            slots.push_back({id, row, routing.weights[i]});
        }
        slots.push_back({bank.routed, row, 1});
    }
    std::stable_sort(slots.begin(), slots.end(),
                     [](const Slot& a, const Slot& b) { return a.expert < b.expert; });
    return slots;
}

std::vector<Visit> list_visits(const Bank& bank, const std::vector<Slot>& slots) {
    std::vector<Visit> visits;
    int64_t blocks = 0;
    for (const Slot& slot : slots) {
        const Expert* expert = bank.experts + slot.expert;
        if (visits.empty() || visits.back().expert != expert)
            visits.push_back({expert, &slot, 0, {}, {}, {}});
        ++visits.back().rows;
        blocks += 2 * count_blocks(expert->gate.inputs) + count_blocks(expert->down.inputs);
    }
    Staged* next = scratch<Staged>(blocks);
    for (Visit& visit : visits) {
        const int64_t per_input = count_blocks(visit.expert->gate.inputs) * visit.rows;
        visit.gate_in = next;
        visit.up_in = next + per_input;
        visit.down_in = next + 2 * per_input;
        next = visit.down_in + count_blocks(visit.expert->down.inputs) * visit.rows;
    }
    return visits;
}

// One block of the expert's inner channels, from its input to the down matrix's staged input.
void activate(const Tier& tier, const Visit& visit, int64_t block, float limit, Block* work) {
    const Expert& expert = *visit.expert;
    Block *gate = work, *up = work + visit.rows;
    tier.multiply(expert.gate, block, visit.gate_in, visit.rows, gate);
    tier.multiply(expert.up, block, visit.up_in, visit.rows, up);
    for (int row = 0; row < visit.rows; ++row) {
        tier.swiglu(gate[row], up[row], limit);
        std::fill(gate[row].values + channels_in(block, expert.down.inputs), gate[row].values + kBlock, 0.f);
        tier.stage(expert.down, block, gate[row], visit.down_in[block * visit.rows + row]);
    }
}

void add_down(const Tier& tier, const Visit& visit, int64_t block, Block* work, float* out) {
    const Matrix& down = visit.expert->down;
    tier.multiply(down, block, visit.down_in, visit.rows, work);
    const int channels = channels_in(block, down.outputs);
    for (int row = 0; row < visit.rows; ++row) {
        const Slot slot = visit.slots[row];
        float* sums = out + slot.row * down.outputs + block * kBlock;
        for (int i = 0; i < channels; ++i) sums[i] += slot.weight * work[row].values[i];
    }
}

void run_visits(const Tier& tier, Team team, const std::vector<Visit>& visits, float limit, Activations x,
                float* out) {
    const int64_t count = visits.size(), hidden = visits[0].expert->gate.inputs;
    int64_t most_rows = 0, inner_blocks = 0, matrix_cost = 0;
    for (const Visit& visit : visits) {
        most_rows = std::max<int64_t>(most_rows, visit.rows);
        inner_blocks = std::max(inner_blocks, count_blocks(visit.expert->down.inputs));
        matrix_cost += cost(hidden * visit.expert->down.inputs, visit.rows);
    }
    Block* work = scratch<Block>(team.threads * 2 * most_rows);

    Phase stage_inputs(2 * count, [&](int64_t item, int) {
        const Visit& visit = visits[item / 2];
        const Matrix& matrix = item % 2 ? visit.expert->up : visit.expert->gate;
        Staged* staged = item % 2 ? visit.up_in : visit.gate_in;
        for (int row = 0; row < visit.rows; ++row)
            stage_row(tier, matrix, x, visit.slots[row].row * x.row_stride, staged + row, visit.rows);
    });
    // Last visit first: the shared expert has the most rows, so its items are the longest.
    Phase gate_and_up(count * inner_blocks, [&](int64_t item, int worker) {
        const Visit& visit = visits[count - 1 - item / inner_blocks];
        if (item % inner_blocks < count_blocks(visit.expert->down.inputs))
            activate(tier, visit, item % inner_blocks, limit, work + worker * 2 * most_rows);
    });
    Phase down(count_blocks(hidden), [&](int64_t block, int worker) {
        for (const Visit& visit : visits) add_down(tier, visit, block, work + worker * 2 * most_rows, out);
    });
    team.sized_for(3 * matrix_cost).run(stage_inputs, gate_and_up, down);
}

}  // namespace

void linear(const Tier& tier, Team team, const Matrix* matrices, int count, bool grouped, Activations x,
            float* out) {
    const int64_t inputs = matrices[0].inputs, in_blocks = count_blocks(inputs);
    int64_t width = 0, out_blocks = 0;
    for (int m = 0; m < count; ++m) {
        width += matrices[m].outputs;
        out_blocks += count_blocks(matrices[m].outputs);
    }
    for (int64_t first_row = 0; first_row < x.rows; first_row += kRowsAtOnce) {
        const int rows = int(std::min<int64_t>(kRowsAtOnce, x.rows - first_row));
        Staged* staged = scratch<Staged>(count * in_blocks * rows);
        Block* work = scratch<Block>(team.threads * rows);

        Phase stage_inputs(count * rows, [&](int64_t item, int) {
            const int64_t m = item / rows, row = item % rows;
            const int64_t first = (first_row + row) * x.row_stride + (grouped ? m * inputs : 0);
            stage_row(tier, matrices[m], x, first, staged + m * in_blocks * rows + row, rows);
        });
        Phase products(out_blocks, [&](int64_t block, int worker) {
            float* destination = out + first_row * width;
            int m = 0;
            for (; block >= count_blocks(matrices[m].outputs); ++m) {
                block -= count_blocks(matrices[m].outputs);
                destination += matrices[m].outputs;
            }
            Block* results = work + worker * rows;
            tier.multiply(matrices[m], block, staged + m * in_blocks * rows, rows, results);
            const size_t bytes = sizeof(float) * channels_in(block, matrices[m].outputs);
            for (int row = 0; row < rows; ++row)
                std::memcpy(destination + row * width + block * kBlock, results[row].values, bytes);
        });
        team.sized_for(cost(inputs * width, rows)).run(stage_inputs, products);
    }
}

void expert_bank(const Tier& tier, Team team, const Bank& bank, Activations x, Routing routing, float* out) {
    std::fill(out, out + x.rows * bank.experts->down.outputs, 0.f);
    for (int64_t row = 0; row < x.rows; row += kRowsAtOnce) {
        const std::vector<Slot> slots =
            list_slots(bank, routing, row, std::min<int64_t>(x.rows, row + kRowsAtOnce));
        run_visits(tier, team, list_visits(bank, slots), bank.limit, x, out);
    }
}

}  // namespace dspark
