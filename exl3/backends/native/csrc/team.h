// Runs independent items on several threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <system_error>
#include <thread>
#include <vector>

namespace dspark {

// Calls body(item, worker) once per item, with worker < threads. The body must not throw.
template <class Body>
class Phase {
  public:
    Phase(int64_t items, Body body) : items_(items), body_(body) {}

    void run_alone() {
        for (int64_t item = 0; item < items_; ++item) body_(item, 0);
    }

    // Returns once all items are done. It waits for items, not threads, so a late thread holds nobody up.
    void take_part(int worker, int threads) {
        for (int64_t first = next_; first < items_;) {
            // Runs start long, to keep reads sequential, and shrink so that the threads end together.
            const int64_t count = std::max<int64_t>(1, (items_ - first) / (4 * threads));
            if (!next_.compare_exchange_weak(first, first + count)) continue;
            for (const int64_t end = first + count; first < end; ++first) body_(first, worker);
            done_ += count;
        }
        // The last items are short. If they take long, their thread has lost its core and may need this one.
        const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(300);
        while (done_ < items_)
            if (std::chrono::steady_clock::now() > patience) std::this_thread::yield();
    }

  private:
    const int64_t items_;
    const Body body_;
    std::atomic<int64_t> next_{0}, done_{0};
};

// GOMP_parallel, which GCC's, LLVM's and Intel's OpenMP runtimes all export.
using OpenMpParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

// Work goes to torch's own OpenMP threads. They spin for a while after each torch op, so a second pool
// would fight them for the cores. Where torch has no OpenMP, threads are started for the call.
struct Team {
    int threads;
    OpenMpParallel openmp;

    // This team, or the caller alone if waking the others would cost more than it saves.
    Team sized_for(int64_t multiply_adds) const {
        return multiply_adds < (openmp ? 1 << 21 : 1 << 24) ? Team{1, nullptr} : *this;
    }

    // Runs the phases in order, within one parallel region: on busy cores each region can cost a time slice.
    template <class... Phases>
    void run(Phases&&... phases) const {
        if (threads == 1) return (phases.run_alone(), ...);
        std::atomic<int> workers{0};
        auto work = [&] {
            const int worker = workers++;
            (phases.take_part(worker, threads), ...);
        };
        start([](void* data) { (*static_cast<decltype(work)*>(data))(); }, &work);
    }

  private:
    void start(void (*work)(void*), void* data) const {
        if (openmp) return openmp(work, data, threads, 0);
        std::vector<std::thread> others;
        others.reserve(threads);
        try {
            while (int(others.size()) < threads - 1) others.emplace_back(work, data);
        } catch (const std::system_error&) {
            // The threads that did start share the items.
        }
        work(data);
        for (std::thread& thread : others) thread.join();
    }
};

}  // namespace dspark
