// Running tasks on the host's threads.
#pragma once

#include "layouts.hpp"
#include "turnout.h"
#include "workspace.hpp"

namespace turnout {

// Thrown inside the library and returned from it as a status.
struct Failure {
    int status;
};

// One of several equal shares of some work.
struct Share {
    Index index = 0, count = 1;

    // This share of [0, total), cut only at multiples of `unit`. It may be empty.
    Range of(Index total, Index unit = 1) const {
        const Index units = ceil_div(total, unit);
        return {std::min(units * index / count * unit, total),
                std::min(units * (index + 1) / count * unit, total)};
    }
};

// Work is estimated in cycles. Less than this is not worth handing to another thread.
constexpr Index kSmallestTask = 8192;

// Reading a weight from memory takes about as long as multiplying it by eight tokens.
constexpr Index gemm_work(Index tokens, Index rows, Index columns) {
    return (tokens + 8) * rows * columns / kLanes;
}

// Memory delivers shorter GEMVs more slowly, so they are cut only where a thread would have none.
constexpr Index kLongTask = gemm_work(1, 512, 1024);

class Threads {
  public:
    Threads(Index count, TurnoutParallelFor parallel_for)
        : parallel_for_(parallel_for), queues_(reused_list<Queue>()) {
        queues_.resize(count);
    }

    Index count() const { return queues_.size(); }

    // The size of task that spreads `work` over the threads, with some to spare for stragglers.
    Index task_size(Index work, Index tasks_per_thread = 4) const {
        const Index even = ceil_div(work, count());
        return std::max(
            {kSmallestTask, count() == 1 ? even : even / tasks_per_thread, std::min(even, kLongTask)});
    }

    // Calls body(task, thread) for every task. A thread starts on its own run of consecutive tasks,
    // which keeps its data in its cache from one call to the next, and then helps the others.
    template <class Body>
    void run(Index tasks, Index work, Body body) {
        const Index threads = std::min({count(), tasks, work / kSmallestTask});
        if (threads <= 1) {
            for (Index task = 0; task < tasks; ++task) body(task, 0);
            return;
        }
        for (Index thread = 0; thread < threads; ++thread) {
            const Range own = Share{thread, threads}.of(tasks);
            queues_[thread] = {own.begin, own.end};
        }
        auto drain = [&](Index thread) {
            for (Index i = 0; i < threads; ++i) {
                Queue& queue = queues_[(thread + i) % threads];
                for (Index task; (task = __atomic_fetch_add(&queue.next, 1, __ATOMIC_RELAXED)) < queue.end;) {
                    body(task, thread);
                }
            }
        };
        const auto enter = [](Index thread, Index, void* context) {
            (*static_cast<decltype(drain)*>(context))(thread);
        };
        if (parallel_for_(0, threads, 1, enter, &drain) != 0) throw Failure{TURNOUT_NO_THREADS};
    }

    // Calls body(share) for as many shares as `work` deserves.
    template <class Body>
    void share_out(Index work, Body body) {
        const Index shares = std::max<Index>(1, work / task_size(work));
        run(shares, work, [&](Index task, Index) { body(Share{task, shares}); });
    }

  private:
    struct alignas(2 * kLineBytes) Queue {
        Index next, end;
    };

    TurnoutParallelFor parallel_for_;
    std::vector<Queue>& queues_;
};

}  // namespace turnout
