// The one scheduler, which serves forward and backward on every matrix unit.
//
// A pass takes each group through a few stages and leaves a row of d_model floats for each pair.
// Groups run in waves whose rows fit in cache, and after a wave its rows are added to their tokens
// in ascending order of expert. Many small groups go to the threads whole. Few or large groups run
// stage by stage, each stage cut into shares. Both ways compute the same bits.
//
// A pass provides:
//   Scratch                a group's memory, constructed from (Carver&, problem, pairs)
//   kStages, kThreadBytes  its number of stages, and the memory it needs on each thread
//   work(stage, pairs)     an estimate in cycles
//   run(stage, task)       one share of one stage
//   add_to(sum, pair, expert, result)
#pragma once

#include <span>

#include "problem.hpp"
#include "workspace.hpp"

namespace turnout {

template <class Scratch>
struct Task {
    const Group& group;
    const Group* following;  // the group this thread will likely run next, if any
    Share share;
    const Scratch& scratch;
    Matrix<float> results;
    std::byte* thread_memory;
};

constexpr Index copy_work(Index tokens, Index columns) { return 4 * tokens * columns / kLanes; }

template <class T, class Pass>
class Schedule {
  public:
    Schedule(const Problem<T>& problem, const Pass& pass, Threads& threads)
        : problem_(problem),
          pass_(pass),
          threads_(threads),
          workspace_(Workspace::of_this_thread()),
          thread_memory_(workspace_.per_thread.reserve(threads.count() * Pass::kThreadBytes)) {}

    // Runs all groups. Each token's sum goes to `out`, unless that is null.
    template <class Out>
    void run(std::span<const Group> groups, Out* out) {
        const Index d_model = problem_.d_model, stride = padded_stride<float>(d_model);
        const Matrix<float> sums = token_sums(out);
        std::vector<char>& started = reused_list<char>();
        started.resize(sums.rows);

        while (!groups.empty()) {
            const auto wave =
                take(groups, kWaveBytes, [&](const Group& group) { return group.size() * stride * 4; });
            first_pair_ = wave.front().pairs.begin;
            results_ = reserve_rows(workspace_.pair_results, wave.back().pairs.end - first_pair_);
            run_wave(wave);
            if (out) add_to_tokens(wave, sums, started);
        }
        threads_.share_out(copy_work(sums.rows, d_model), [&](Share share) {
            const Range tokens = share.of(sums.rows);
            for (Index t = tokens.begin; t < tokens.end; ++t) {
                if (kSumsInPlace<Out> && started[t]) continue;
                for (Index c = 0; c < d_model; c += kLanes) {
                    store(out + t * d_model + c, started[t] ? load(sums.row(t) + c) : Vec{}, d_model - c);
                }
            }
        });
    }

  private:
    using Scratch = typename Pass::Scratch;

    // Per thread: the results of one wave, and the scratch of the groups that are in flight at once.
    static constexpr Index kWaveBytes = 2 << 20, kRoundBytes = 1 << 20;

    // 16-bit outputs are summed in float32 first, and rounded once.
    template <class Out>
    static constexpr bool kSumsInPlace = std::is_same_v<Out, float>;

    template <class Out>
    Matrix<float> token_sums(Out* out) const {
        const Index rows = out ? problem_.tokens : 0;
        if constexpr (kSumsInPlace<Out>) return {out, rows, problem_.d_model, problem_.d_model};
        return reserve_rows(workspace_.token_sums, rows);
    }

    // Removes the leading groups that fit in `bytes_per_thread`, and always at least one.
    template <class Bytes>
    std::span<const Group> take(std::span<const Group>& groups, Index bytes_per_thread,
                                Bytes bytes_of) const {
        std::size_t count = 1;
        Index room = bytes_per_thread * threads_.count() - bytes_of(groups[0]);
        while (count < groups.size() && (room -= bytes_of(groups[count])) >= 0) ++count;
        return std::exchange(groups, groups.subspan(count)).first(count);
    }

    Matrix<float> reserve_rows(Buffer& buffer, Index rows) const {
        const Index bytes = rows * padded_stride<float>(problem_.d_model) * 4;
        return Carver{buffer.reserve(bytes)}.matrix<float>(rows, problem_.d_model);
    }

    Index scratch_bytes(Index pairs) const {
        Carver measure;
        Scratch(measure, problem_, pairs);
        return measure.used;
    }

    Index total_work(Index pairs) const {
        Index work = 0;
        for (int stage = 0; stage < Pass::kStages; ++stage) work += pass_.work(stage, pairs);
        return work;
    }

    Task<Scratch> task(const Group& group, const Group* following, Share share, const Scratch& scratch,
                       Index thread) const {
        const Range rows{group.pairs.begin - first_pair_, group.pairs.end - first_pair_};
        return {group,
                following,
                share,
                scratch,
                results_.slice_rows(rows),
                thread_memory_ + thread * Pass::kThreadBytes};
    }

    void run_wave(std::span<const Group> wave) {
        Index work = 0, largest = 0;
        for (const Group& group : wave) {
            work += total_work(group.size());
            largest = std::max(largest, group.size());
        }
        // With eight groups or more to a thread, little is lost while the last one finishes.
        if (work >= 8 * threads_.count() * total_work(largest)) return run_whole(wave, work);
        while (!wave.empty()) {
            run_in_shares(
                take(wave, kRoundBytes, [&](const Group& group) { return scratch_bytes(group.size()); }));
        }
    }

    void run_whole(std::span<const Group> groups, Index work) {
        Index bytes_per_group = 0;  // a smaller group may run on another unit, and need more
        for (const Group& group : groups)
            bytes_per_group = std::max(bytes_per_group, scratch_bytes(group.size()));
        std::byte* memory = workspace_.per_group.reserve(threads_.count() * bytes_per_group);
        threads_.run(groups.size(), work, [&](std::size_t g, Index thread) {
            Carver carver{memory + thread * bytes_per_group};
            const Scratch scratch(carver, problem_, groups[g].size());
            const Group* following = g + 1 < groups.size() ? &groups[g + 1] : nullptr;
            for (int stage = 0; stage < Pass::kStages; ++stage) {
                pass_.run(stage, task(groups[g], following, {}, scratch, thread));
            }
        });
    }

    void run_in_shares(std::span<const Group> groups) {
        Index bytes = 0;
        for (const Group& group : groups) bytes += scratch_bytes(group.size());
        Carver carver{workspace_.per_group.reserve(bytes)};
        std::vector<Scratch>& scratch = reused_list<Scratch>();
        for (const Group& group : groups) scratch.emplace_back(carver, problem_, group.size());

        auto& shares = reused_list<std::pair<std::size_t, Share>>();
        for (int stage = 0; stage < Pass::kStages; ++stage) {
            Index work = 0;
            for (const Group& group : groups) work += pass_.work(stage, group.size());
            const Index size = threads_.task_size(work);
            shares.clear();
            for (std::size_t g = 0; g < groups.size(); ++g) {
                const Index count =
                    std::max<Index>(1, (pass_.work(stage, groups[g].size()) + size / 2) / size);
                for (Index index = 0; index < count; ++index) shares.push_back({g, {index, count}});
            }
            threads_.run(shares.size(), work, [&](Index i, Index thread) {
                const auto [g, share] = shares[i];
                pass_.run(stage, task(groups[g], nullptr, share, scratch[g], thread));
            });
        }
    }

    // A thread owns a range of tokens, so no two threads add to one row.
    void add_to_tokens(std::span<const Group> wave, Matrix<float> sums, std::vector<char>& started) {
        threads_.share_out(copy_work(results_.rows, sums.columns), [&](Share share) {
            const Range tokens = share.of(sums.rows);
            const auto before = [](const Pair& pair, Index token) { return pair.token < token; };
            const Pair* pairs = problem_.pairs.data();
            for (const Group& group : wave) {
                Index p = std::lower_bound(pairs + group.pairs.begin, pairs + group.pairs.end, tokens.begin,
                                           before) -
                          pairs;
                for (; p < group.pairs.end && pairs[p].token < tokens.end; ++p) {
                    float* sum = sums.row(pairs[p].token);
                    if (!started[pairs[p].token]) {
                        started[pairs[p].token] = true;
                        std::fill_n(sum, sums.columns, 0.f);
                    }
                    pass_.add_to(sum, p, group.expert, results_.row(p - first_pair_));
                }
            }
        });
    }

    const Problem<T>& problem_;
    const Pass& pass_;
    Threads& threads_;
    Workspace& workspace_;
    std::byte* thread_memory_;
    Matrix<float> results_{};  // of the current wave
    Index first_pair_ = 0;
};

}  // namespace turnout
