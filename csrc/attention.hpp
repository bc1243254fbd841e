// Causal grouped-query attention over a KV cache, with sliding windows, padding and sinks.
//
// Keys are taken in blocks, counted from a sequence's first real token. Each block gives a query a partial
// softmax, and those are merged in order. So a query has the same bits in prefill and in decoding, padded or
// not, and whether or not its blocks were split between threads.
#pragma once

#include <limits>

#include "activation.hpp"
#include "microkernel.hpp"
#include "projection.hpp"

namespace turnout {

// One layer's KV cache, as [sequence][head][position][feature].
template <class T>
struct KVCache : TurnoutCache {
    T* key(Index sequence, Index head, Index position) const {
        return static_cast<T*>(keys) + offset(sequence, head, position);
    }
    T* value(Index sequence, Index head, Index position) const {
        return static_cast<T*>(values) + offset(sequence, head, position);
    }

  private:
    Index offset(Index sequence, Index head, Index position) const {
        return sequence * sequence_stride + head * head_stride + (position - first) * position_stride;
    }
};

template <class T>
class Attention {
    static constexpr Index kKeys = 128;    // in a block
    static constexpr Index kQueries = 48;  // that pass over a block while it is in the CPU cache
    static constexpr int kTileQueries = kDotTile.rows * kDotTile.vectors / 4, kTileKeys = 4, kTileVectors = 4;

    // Queries that share their keys. Query q is head q % group of the sequence's token q / group.
    struct Unit {
        Index sequence, kv_head;
        Range queries;
        Index origin;  // the position at which block 0 starts
        Range blocks;
        Index first_partial;
    };

    // A softmax over some keys: the largest score, the sum of exp(score - peak), and that of the values.
    struct Partial {
        float* data;
        float& peak() const { return data[0]; }
        float& weight() const { return data[1]; }
        float* sums() const { return data + kLanes; }
    };

  public:
    // `queries` and `out` are [tokens, heads, d_head], for that range of the step's tokens.
    Attention(const TurnoutStep& step, const TurnoutAttention& layer, const TurnoutCache& cache, Range tokens,
              const float* queries, float* out)
        : step_(step),
          layer_(layer),
          cache_{cache},
          tokens_(tokens),
          queries_(queries),
          out_(out),
          group_(layer.heads / layer.kv_heads),
          partial_size_(kLanes + round_up(layer.d_head, kLanes)) {}

    void run(Host host) const {
        const std::vector<Unit>& units = list_units();
        Index partials = 0, work = 0;
        for (const Unit& unit : units) {
            partials += unit.queries.size() * unit.blocks.size();
            work += gemm_work(unit.queries.size(), visible(unit, unit.queries).size(), 2 * layer_.d_head);
        }
        const Index count = units.size();
        Threads threads(host.threads, host.parallel_for);
        // Decoding has too few units to keep many threads busy, so there they share each unit's blocks.
        const bool splits = host.threads > 1 && count < 4 * host.threads && step_.length * group_ <= kQueries;
        Buffer& memory = Workspace::of_this_thread().per_group;
        if (!splits) {
            const Index per_thread = 2 * kQueries * partial_size_;
            float* scratch = memory.reserve<float>(host.threads * per_thread);
            return threads.run(count, work, [&](Index u, Index thread) {
                float* block_sums = scratch + thread * per_thread;
                merge_blocks(units[u], block_sums + per_thread / 2,
                             [&](Index block) { return attend(units[u], block, block_sums); });
            });
        }
        float* scratch = memory.reserve<float>((partials + host.threads * kQueries) * partial_size_);
        const auto stored = [&](const Unit& unit, Index block) {
            return scratch +
                   (unit.first_partial + (block - unit.blocks.begin) * unit.queries.size()) * partial_size_;
        };
        const Index shares = ceil_div(4 * host.threads, count);
        threads.run(count * shares, work, [&](Index task, Index) {
            const Unit& unit = units[task / shares];
            for (auto [b, end] = Share{task % shares, shares}.of(unit.blocks.size()); b < end; ++b)
                attend(unit, unit.blocks.begin + b, stored(unit, unit.blocks.begin + b));
        });
        threads.run(count, 4 * partials * partial_size_ / kLanes, [&](Index u, Index thread) {
            merge_blocks(units[u], scratch + (partials + thread * kQueries) * partial_size_,
                         [&](Index block) { return stored(units[u], block); });
        });
    }

  private:
    const std::uint8_t* mask_of(Index sequence) const {
        return step_.mask ? step_.mask + sequence * (step_.past + step_.length) : nullptr;
    }

    const std::vector<Unit>& list_units() const {
        std::vector<Unit>& units = reused_list<Unit>();
        Index partials = 0;
        for (Index sequence = tokens_.begin / step_.length; sequence * step_.length < tokens_.end;
             ++sequence) {
            const Index start = sequence * step_.length;
            const Range all{std::max<Index>(tokens_.begin - start, 0) * group_,
                            std::min(tokens_.end - start, step_.length) * group_};
            const std::uint8_t* mask = mask_of(sequence);
            Index origin = 0;
            while (mask && origin < step_.past + step_.length && !mask[origin]) ++origin;
            for (Index head = 0; head < layer_.kv_heads; ++head) {
                for (Index q = all.begin; q < all.end; q += kQueries) {
                    Unit unit{sequence, head, all.block(q, kQueries), origin, {0, 0}, partials};
                    if (const Range keys = visible(unit, unit.queries); keys.size() > 0)
                        unit.blocks = {(keys.begin - origin) / kKeys, ceil_div(keys.end - origin, kKeys)};
                    partials += unit.queries.size() * unit.blocks.size();
                    units.push_back(unit);
                }
            }
        }
        return units;
    }

    // The positions that any of these queries may attend to.
    Range visible(const Unit& unit, Range queries) const {
        const Index first = step_.past + queries.begin / group_,
                    last = step_.past + (queries.end - 1) / group_;
        const Index begin = std::max(unit.origin, layer_.window ? first + 1 - layer_.window : 0);
        return {begin, std::max(begin, last + 1)};
    }

    // Those among them that lie in the block that starts at `start`, counted from there.
    Range visible(const Unit& unit, Range queries, Index start) const {
        const Range all = visible(unit, queries);
        return {std::clamp<Index>(all.begin - start, 0, kKeys), std::clamp<Index>(all.end - start, 0, kKeys)};
    }

    Index head_of(const Unit& unit, Index query) const { return unit.kv_head * group_ + query % group_; }

    // Where a query lies in `queries_` and `out_`.
    Index offset_of(const Unit& unit, Index query) const {
        const Index token = unit.sequence * step_.length + query / group_ - tokens_.begin;
        return (token * layer_.heads + head_of(unit, query)) * layer_.d_head;
    }

    // Writes a Partial for each of the unit's queries, and returns them.
    float* attend(const Unit& unit, Index block, float* partials) const {
        const Index start = unit.origin + block * kKeys;
        for (Index q = unit.queries.begin, size; q < unit.queries.end; q += size) {
            size = next_tile_size(unit.queries.end - q, kTileQueries);
            with_constant<kTileQueries>(size, [&]<int Queries>() {
                attend_tile<Queries>(unit, q, start, partials + (q - unit.queries.begin) * partial_size_);
            });
        }
        return partials;
    }

    template <int Queries>
    TURNOUT_NOINLINE void attend_tile(const Unit& unit, Index first_query, Index start,
                                      float* partials) const {
        const Range keys = visible(unit, {first_query, first_query + Queries}, start);
        for (int q = 0; q < Queries; ++q) Partial{partials + q * partial_size_}.weight() = 0;
        if (keys.size() == 0) return;
        const T* key = cache_.key(unit.sequence, unit.kv_head, start + keys.begin);
        const T* value = cache_.value(unit.sequence, unit.kv_head, start + keys.begin);
        const bool is_first = first_query == unit.queries.begin;  // it finds the block in memory
        const float* queries[Queries];
        for (int q = 0; q < Queries; ++q) queries[q] = queries_ + offset_of(unit, first_query + q);

        alignas(kLineBytes) float scores[Queries][kKeys + kLanes];
        score(queries, key, is_first ? value : nullptr, keys, scores);
        const std::uint8_t* mask = mask_of(unit.sequence);
        for (int q = 0; q < Queries; ++q) {
            const Range own = visible(unit, {first_query + q, first_query + q + 1}, start);
            softmax(scores[q], keys, own, mask ? mask + start : nullptr, {partials + q * partial_size_});
        }
        const Index d_head = layer_.d_head;
        const auto weigh = [&]<int Vectors>(Index column, Index count) TURNOUT_INLINE_LAMBDA {
            sum_values<Vectors>(scores, value + column, is_first ? key + column : nullptr, keys, count,
                                Partial{partials}.sums() + column);
        };
        constexpr Index kWidth = kTileVectors * kLanes;
        Index column = 0;
        for (; column + kWidth <= d_head; column += kWidth)
            weigh.template operator()<kTileVectors>(column, kLanes);
        for (; column < d_head; column += kLanes) weigh.template operator()<1>(column, d_head - column);
    }

    // The dot products of queries and keys. Meanwhile it prefetches `values`, unless that is null.
    template <int Queries>
    TURNOUT_INLINE void score(const float* const (&queries)[Queries], const T* first_key, const T* values,
                              Range keys, float (&scores)[Queries][kKeys + kLanes]) const {
        const Index stride = cache_.position_stride, d_head = layer_.d_head, count = keys.size();
        const float scale = layer_.scale;
        for (Index k = 0; k < count; k += kTileKeys) {
            const T* rows[kTileKeys];  // a short tile repeats its last key
            TURNOUT_UNROLL
            for (int i = 0; i < kTileKeys; ++i) rows[i] = first_key + std::min(k + i, count - 1) * stride;
            for (Index byte = 0; values && byte < d_head * Index(sizeof(T)); byte += kLineBytes)
                prefetch_rows<kTileKeys>(values + k * stride, byte, stride * sizeof(T));
            Vec sums[Queries][kTileKeys] = {};
            for_each_vector(d_head, [&](Index c, Index left) TURNOUT_INLINE_LAMBDA {
                Vec query[Queries];
                TURNOUT_UNROLL
                for (int q = 0; q < Queries; ++q) query[q] = load(queries[q] + c, left);
                TURNOUT_UNROLL
                for (int i = 0; i < kTileKeys; ++i) {
                    const Vec key = load(rows[i] + c, left);
                    TURNOUT_UNROLL
                    for (int q = 0; q < Queries; ++q)
                        sums[q][i] = multiply_add<float>(query[q], key, sums[q][i]);
                }
            });
            TURNOUT_UNROLL
            for (int q = 0; q < Queries; ++q) {
                const Vec totals = quad_totals(sums[q][0], sums[q][1], sums[q][2], sums[q][3]);
                write(scores[q] + keys.begin + k, sum_of_quads(totals) * scale);
            }
        }
    }

    // Turns the scores of `keys` into exp(score - peak), or into 0 if masked or outside `own`.
    static void softmax(float* scores, Range keys, Range own, const std::uint8_t* mask, Partial partial) {
        const Range vectors{keys.begin / kLanes * kLanes, round_up(keys.end, kLanes)};
        for (Index k = vectors.begin; k < own.begin; ++k) scores[k] = -INFINITY;
        for (Index k = own.end; k < vectors.end; ++k) scores[k] = -INFINITY;
        if (mask && own.size() > 0 && std::memchr(mask + own.begin, 0, own.size())) {
            for (Index k = own.begin; k < own.end; ++k) scores[k] = mask[k] ? scores[k] : -INFINITY;
        }
        Vec peaks = splat(std::numeric_limits<float>::lowest()), weights{};
        for (Index k = vectors.begin; k < vectors.end; k += kLanes)
            peaks = load(scores + k) > peaks ? load(scores + k) : peaks;
        const float peak = largest(peaks);
        for (Index k = vectors.begin; k < vectors.end; k += kLanes) {
            const Vec weight = exp_of_negative(load(scores + k) - peak);
            store(scores + k, weight);
            weights += weight;
        }
        partial.peak() = peak, partial.weight() = total(weights);
    }

    // Some columns of weights * values. Meanwhile it prefetches the block after `keys_read`, unless null.
    template <int Vectors, int Queries>
    TURNOUT_INLINE void sum_values(const float (&weights)[Queries][kKeys + kLanes], const T* values,
                                   const T* keys_read, Range keys, Index count, float* to) const {
        const Index stride = cache_.position_stride;
        Vec sums[Queries][Vectors] = {};
        for (Index k = 0; k < keys.size(); ++k) {
            if (keys_read)
                prefetch<Vectors * kLanes * sizeof(T)>(keys_read, (keys.size() + k) * stride * sizeof(T));
            Vec weight[Queries];
            TURNOUT_UNROLL
            for (int q = 0; q < Queries; ++q) weight[q] = splat(weights[q][keys.begin + k]);
            TURNOUT_UNROLL
            for (int v = 0; v < Vectors; ++v) {
                const Vec value = load(values + k * stride + v * kLanes, count);
                TURNOUT_UNROLL
                for (int q = 0; q < Queries; ++q)
                    sums[q][v] = multiply_add<float>(weight[q], value, sums[q][v]);
            }
        }
        TURNOUT_UNROLL
        for (int i = 0; i < Queries * Vectors; ++i)
            store(to + i / Vectors * partial_size_ + i % Vectors * kLanes, sums[i / Vectors][i % Vectors]);
    }

    // Merges what partials_of(block) returns for each block, and writes the unit's results.
    template <class PartialsOf>
    void merge_blocks(const Unit& unit, float* totals, PartialsOf partials_of) const {
        const Index count = unit.queries.size(), d_head = layer_.d_head;
        std::fill_n(totals, count * partial_size_, 0.f);
        for (Index q = 0; q < count; ++q) {
            const Partial sum{totals + q * partial_size_};
            // A sink is a key whose value is zero.
            const Index head = head_of(unit, unit.queries.begin + q);
            sum.peak() = layer_.sinks.data ? load(layer_.sinks, head, 1)[0] : -INFINITY;
            sum.weight() = layer_.sinks.data ? 1 : 0;
        }
        for (Index block = unit.blocks.begin; block < unit.blocks.end; ++block) {
            float* partials = partials_of(block);
            for (Index q = 0; q < count; ++q)
                merge({totals + q * partial_size_}, {partials + q * partial_size_});
        }
        for (Index q = 0; q < count; ++q) {
            const Partial sum{totals + q * partial_size_};
            const float scale = sum.weight() == 0 ? 0 : 1 / sum.weight();  // left padding sees no key at all
            float* to = out_ + offset_of(unit, unit.queries.begin + q);
            for (Index c = 0; c < d_head; c += kLanes)
                store(to + c, load(sum.sums() + c) * scale, d_head - c);
        }
    }

    void merge(Partial sum, Partial part) const {
        if (part.weight() == 0) return;
        const float peak = std::max(sum.peak(), part.peak());
        const Vec decays = exp_of_negative(Vec{sum.peak() - peak, part.peak() - peak});
        const Vec kept = splat(decays[0]), added = splat(decays[1]);
        sum.peak() = peak, sum.weight() = sum.weight() * decays[0] + part.weight() * decays[1];
        for (Index c = 0; c < layer_.d_head; c += kLanes)
            store(sum.sums() + c, fma(load(part.sums() + c), added, load(sum.sums() + c) * kept));
    }

    const TurnoutStep& step_;
    const TurnoutAttention& layer_;
    const KVCache<T> cache_;
    const Range tokens_;
    const float* const queries_;
    float* const out_;
    const Index group_, partial_size_;
};

}  // namespace turnout
