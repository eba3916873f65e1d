// The quantiser's search. A node is the bits that two neighbouring states share. Only the nodes' costs are
// kept; the traceback finds each winning state again, which spares the vector loop an argmin.
#include <limits>

#include "operations.h"

namespace dspark {
namespace {

constexpr int kRing = 256, kStates = 1 << 16;
constexpr float kUnreachable = std::numeric_limits<float>::infinity();

class Search {
  public:
    Search(const Tier& tier, const float* codebook, int half_bits)
        : tier_(tier), codebook_(codebook), half_bits_(half_bits), stride_(kStates >> new_bits(0)) {
        for (int parity = 0; parity <= half_bits % 2; ++parity) {
            const int nodes = kStates >> new_bits(parity);
            ordered_[parity].reserve(kStates);
            for (int node = 0; node < nodes; node += kNodeRun)
                for (int state = node; state < kStates; state += nodes)
                    ordered_[parity].insert(ordered_[parity].end(), codebook + state,
                                            codebook + state + kNodeRun);
        }
    }

    size_t history_size() const { return size_t(kRing + 2) * stride_; }

    void solve(const float* targets, int32_t* states, float* history) const {
        // A free pass from the ring's middle picks the node at its seam. The second is tied to that node.
        std::fill(history, history + stride_, 0.f);
        const float* costs = advance(targets, kRing / 2, history);
        trace(targets, kRing / 2, history, std::min_element(costs, costs + stride_) - costs, states);
        const int seam = states[0] >> new_bits(0);

        std::fill(history, history + stride_, kUnreachable);
        history[seam] = 0;
        advance(targets, 0, history);
        trace(targets, 0, history, seam, states);
    }

  private:
    // At half rates, odd positions take the extra bit.
    int new_bits(int position) const { return (half_bits_ + position % 2) / 2; }

    const float* advance(const float* targets, int first, float* costs) const {
        for (int position = first; position < first + kRing; ++position, costs += stride_) {
            const float* values = ordered_[(position + 1) % 2 & half_bits_].data();
            tier_.relax({values, costs, costs + stride_, new_bits(position), new_bits(position + 1),
                         targets[position % kRing]});
        }
        return costs;
    }

    void trace(const float* targets, int first, const float* history, int node, int32_t* states) const {
        for (int step = kRing - 1; step >= 0; --step) {
            const int position = (first + step) % kRing, bits = new_bits(position);
            const float* before = history + size_t(step) * stride_;
            float least = kUnreachable;
            states[position] = node;
            for (int state = node; state < kStates; state += kStates >> new_bits(position + 1)) {
                const float error = targets[position] - codebook_[state];
                const float cost = before[state >> bits] + error * error;
                if (cost < least) {
                    least = cost;
                    states[position] = state;
                }
            }
            node = states[position] >> bits;
        }
    }

    const Tier& tier_;
    const float* codebook_;
    int half_bits_, stride_;
    std::vector<float> ordered_[2];  // the codebook as Relaxation wants it, by the next position's parity
};

}  // namespace

void viterbi(const Tier& tier, Team team, const float* codebook, int half_bits, const float* targets,
             int64_t tiles, int32_t* states) {
    const Search search(tier, codebook, half_bits);
    std::vector<Block> histories(team.threads * (search.history_size() / kBlock));
    team.run(Phase(tiles, [&](int64_t tile, int worker) {
        float* history = reinterpret_cast<float*>(histories.data()) + worker * search.history_size();
        search.solve(targets + tile * kRing, states + tile * kRing, history);
    }));
}

}  // namespace dspark
