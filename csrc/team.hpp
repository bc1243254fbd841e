// Holding the host's threads in one parallel region, for a call that is made of hundreds of short stages.
#pragma once

#include <atomic>
#include <exception>
#include <thread>

#include "threads.hpp"

namespace turnout {

// The threads that a stage may use, and the loop that reaches them.
struct Host {
    Index threads;
    TurnoutParallelFor parallel_for;

    // Calls body(row) for all rows, on as many threads as rows of this width deserve.
    template <class Body>
    void for_each_row(Index rows, Index width, Body body) const {
        if (rows == 1) return body(0);
        Threads(threads, parallel_for).share_out(4 * rows * width / kLanes, [&](Share share) {
            for (auto [row, end] = share.of(rows); row < end; ++row) body(row);
        });
    }
};

// Thread 0 leads: it runs the program, and posts each stage to the others, who spin between stages. A post
// that nobody has taken up goes back to the leader, so a thread that is late or absent delays nothing.
class Team {
  public:
    // Calls program(host) once. That host's loop needs no new parallel region.
    template <class Program>
    static void run(Host outer, Program program) {
        if (outer.threads == 1) return program(outer);
        Team team(outer.threads);
        auto work = [&](Index member) {
            if (member > 0) return team.follow(team.desks_[member]);
            led_ = &team;
            try {
                program(Host{outer.threads, post});
            } catch (...) {
                team.failure_ = std::current_exception();
            }
            for (Desk& desk : team.desks_) desk.state.store(kDismissed, std::memory_order_release);
        };
        const auto enter = [](Index member, Index, void* context) {
            (*static_cast<decltype(work)*>(context))(member);
        };
        if (outer.parallel_for(0, outer.threads, 1, enter, &work) != 0) throw Failure{TURNOUT_NO_THREADS};
        if (team.failure_) std::rethrow_exception(team.failure_);
    }

  private:
    enum State { kIdle, kPosted, kBusy, kDismissed };

    struct alignas(2 * kLineBytes) Desk {
        std::atomic<State> state = kIdle;
        void (*body)(Index, Index, void*);
        void* context;
        Index index;

        // Runs the posted work, unless there is none or another thread has taken it.
        void take_up() {
            State expected = kPosted;
            if (!state.compare_exchange_strong(expected, kBusy, std::memory_order_acquire)) return;
            body(index, index + 1, context);
            state.store(kIdle, std::memory_order_release);
        }

        State wait_while(State present) const {
            constexpr int kSpins = 1024;  // after these, the awaited thread may need this core
            for (int spin = 0;; spin += spin < kSpins) {
                if (const State now = state.load(std::memory_order_acquire); now != present) return now;
                spin < kSpins ? relax() : std::this_thread::yield();
            }
        }
    };

    explicit Team(Index threads) : desks_(threads) {}

    static void relax() {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
    }

    static void follow(Desk& desk) {
        while (desk.wait_while(kIdle) != kDismissed) desk.take_up();
    }

    // A TurnoutParallelFor, for `Threads`: it asks for one index for each thread, from 0 on.
    static std::int32_t post(Index, Index count, Index, void (*body)(Index, Index, void*), void* context) {
        std::vector<Desk>& desks = led_->desks_;
        for (Index i = 1; i < count; ++i) {
            desks[i].body = body, desks[i].context = context, desks[i].index = i;
            desks[i].state.store(kPosted, std::memory_order_release);
        }
        body(0, 1, context);
        for (Index i = 1; i < count; ++i) {
            desks[i].take_up();
            desks[i].wait_while(kBusy);
        }
        return 0;
    }

    static inline thread_local Team* led_ = nullptr;
    std::vector<Desk> desks_;
    std::exception_ptr failure_;
};

}  // namespace turnout
