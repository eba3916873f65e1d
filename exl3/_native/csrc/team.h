// Runs independent items on several threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <system_error>
#include <thread>
#include <vector>

namespace dspark {

// GOMP_parallel, which GCC's, LLVM's and Intel's OpenMP runtimes all export.
using OpenMpParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

// Work goes to torch's own OpenMP threads. They spin for a while after each torch op, so a second pool
// would fight them for the cores. Where torch has no OpenMP, threads are started for the call.
struct Team {
    int threads;
    OpenMpParallel openmp;

    // This team, or the caller alone if waking the others would cost more than it saves.
    Team sized_for(int64_t multiply_adds) const {
        return multiply_adds < (openmp ? 1 << 20 : 1 << 24) ? Team{1, nullptr} : *this;
    }

    // Calls body(item, worker) once per item, with worker < threads. It must not throw.
    template <class Body>
    void for_each(int64_t items, const Body& body) const {
        if (threads == 1 || items == 1) {
            for (int64_t item = 0; item < items; ++item) body(item, 0);
            return;
        }
        std::atomic<int64_t> next{0};
        std::atomic<int> workers{0};
        // Runs start long, to keep reads sequential, and shrink so that the threads end together.
        auto work = [&] {
            const int worker = workers++;
            for (int64_t first = next; first < items;) {
                const int64_t end = first + std::max<int64_t>(1, (items - first) / (4 * threads));
                if (!next.compare_exchange_weak(first, end)) continue;
                for (; first < end; ++first) body(first, worker);
            }
        };
        run([](void* data) { (*static_cast<decltype(work)*>(data))(); }, &work);
    }

  private:
    void run(void (*work)(void*), void* data) const {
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
