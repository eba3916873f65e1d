// The whole operations that Python calls.
#pragma once

#include "team.h"
#include "tier.h"

namespace dspark {

struct Activations {
    const uint8_t* data;
    Kind kind;
    long long rows, row_stride;  // in elements
};

// out is [rows, the matrices' outputs side by side]. Grouped matrices read consecutive slices of a row.
void linear(const Tier& tier, Team team, const Matrix* matrices, int count, bool grouped, Activations x,
            float* out);

struct Expert {
    Matrix gate, up, down;
};

struct Bank {
    const Expert* experts;  // the routed ones, then the shared one
    long long routed;
    float limit;
};

struct Routing {
    const int64_t* ids;  // [rows, top_k]
    const float* weights;
    long long top_k;
};

// out is [rows, hidden]. Throws std::invalid_argument for an id out of range.
void expert_bank(const Tier& tier, Team team, const Bank& bank, Activations x, Routing routing, float* out);

// For each tile of 256 targets in ring order, the tail-biting run of states whose values are nearest.
void viterbi(const Tier& tier, Team team, const float* codebook, int half_bits, const float* targets,
             int64_t tiles, int32_t* states);

}  // namespace dspark
