// The floating-point GEMMs on vector registers, each a loop nest around the micro-kernel. In all of them
// the broadcast operand stays in L1 while a block of the vector operand streams from L2.
#pragma once

#include <limits>

#include "dequantize.hpp"
#include "microkernel.hpp"

namespace turnout {

// The words of a sum that are taken at a time, in each GEMM.
constexpr Index kNtDepth = 512, kNnDepth = 128, kTnDepth = 256;
constexpr Index kBlockColumns = 256;
constexpr Index kBlockRows = 192;
constexpr Index kL2Share = 512 << 10;   // what one operand may take of the L2 cache
constexpr Index kLookahead = 16 << 10;  // enough to cover the latency of memory

constexpr Index kPanelWidth = kOuterTile.vectors * kLanes;
constexpr Index kRowPanelWidth = 48;  // a whole number of tile rows and of vectors
template <class Op>
using ColumnPanels = Panels<Op, kPanelWidth>;

// Tokens for the NT GEMM. A vector holds four consecutive words of each of kQuads tokens, so one layout
// suits a single token and hundreds. With four quads, and float32:
//
//   vector 0    t0: f0 f1 f2 f3   t1: f0 f1 f2 f3   t2: ...   t3: ...
//               t0: f4 f5 f6 f7   t1: f4 f5 f6 f7   ...
//   vector 1    t4: f0 f1 f2 f3   ...
template <class Op>
struct TokenQuads {
    static constexpr Index kTokenUnit = kQuads;
    static constexpr Index kPerQuad = 4 * kPerWord<Op>;
    static constexpr Index kPerVector = kLanes * kPerWord<Op>;

    Index tokens, stride;
    Op* data;

    TokenQuads(Carver& memory, Index tokens, Index features)
        : tokens(tokens),
          stride(padded_stride<Op>(round_up(features, kLanes) * kQuads)),
          data(memory.take<Op>(vectors() * stride)) {}

    Index vectors() const { return ceil_div(tokens, kQuads); }
    Op* at(Index vector, Index feature) const { return data + vector * stride + feature * kQuads; }

    template <class RowAt>
    void pack(Range rows, Range features, RowAt row_at) const {
        const TokenQuads self = *this;  // a copy stays in registers across the stores
        for (Index t = rows.begin; t < rows.end; ++t) {
            const auto* row = row_at(t);
            for (Index c = 0; c < features.size(); c += kLanes)
                self.put(t, features.begin + c, load(row + c, features.size() - c));
        }
        // Tokens that only fill up a vector are zeroed: leftover bits could be subnormal, which is slow.
        for (Index t = rows.end; rows.size() > 0 && t % kQuads != 0; ++t) {
            for (Index c = features.begin; c < features.end; c += kLanes) self.put(t, c, Vec{});
        }
    }

  private:
    // Stores kLanes consecutive features of one token.
    TURNOUT_INLINE void put(Index token, Index feature, Vec values) const {
        const auto cast = cast_to<Op>(values);
        Op* to = at(std::size_t(token) / kQuads, feature) + std::size_t(token) % kQuads * kPerQuad;
        TURNOUT_UNROLL
        for (std::size_t quad = 0; quad < sizeof cast / 16; ++quad) {
            write(to + quad * kPerVector, read<Quad>(reinterpret_cast<const char*>(&cast) + 16 * quad));
        }
    }
};

// One strip of weight rows times all tokens, over `depth`. It sets `out`, or adds to it.
template <class Op, class T>
TURNOUT_NOINLINE void multiply_strip(const TokenQuads<Op>& tokens, const Matrix<T>& strip, Range depth,
                                     const Matrix<float>& sums_to, Prefetcher& prefetcher) {
    const Matrix<float> out = sums_to;  // a copy stays in registers across the stores
    constexpr int kRows = kDotTile.rows;
    // A short strip repeats its last row. Those sums land in the padding of `out`.
    using Left = std::conditional_t<kPerWord<Op> == 2, const float, const T>;
    Left* rows[kRows];
    for (Index r = 0; r < kRows; ++r)
        rows[r] = reinterpret_cast<Left*>(strip.row(std::min(r, strip.rows - 1)));
    const Index steps = ceil_div(depth.size(), TokenQuads<Op>::kPerQuad);

    for (Index vector = 0, size; vector < tokens.vectors(); vector += size) {
        size = next_tile_size(tokens.vectors() - vector, kDotTile.vectors);
        with_constant<kDotTile.vectors>(size, [&]<int Vectors>() TURNOUT_INLINE_LAMBDA {
            tile<Op, 4, 4, kLanes, kRows, Vectors>(
                rows, tokens.at(vector, depth.begin), tokens.stride / kPerWord<Op>, steps, prefetcher,
                [&](const auto& sums) TURNOUT_INLINE_LAMBDA {
                    TURNOUT_UNROLL
                    for (int v = 0; v < Vectors; ++v) {
                        Vec totals[kRows / 4];
                        TURNOUT_UNROLL
                        for (int r = 0; r < kRows; r += 4) {
                            totals[r / 4] =
                                quad_totals(sums[r][v], sums[r + 1][v], sums[r + 2][v], sums[r + 3][v]);
                        }
                        TURNOUT_UNROLL
                        for (int quad = 0; quad < kQuads; ++quad) {
                            const Index token = (vector + v) * kQuads + quad;
                            if (v == Vectors - 1 && token >= out.rows) break;
                            TURNOUT_UNROLL
                            for (int r = 0; r < kRows; r += 4) {
                                float* to = out.row(token) + r;
                                const Quad sum = quad_of(totals[r / 4], quad);
                                write(to, depth.begin == 0 ? sum : sum + read<Quad>(to));
                            }
                        }
                    }
                });
        });
    }
}

constexpr Index kGemvDepth = kLineBytes / sizeof(BFloat16);
// Rows are often a multiple of 2 KiB long, so all runs lie in one set of L1. It has room for eight.
constexpr int kGemvRuns = std::min(kLanes, 8), kGemvSums = kGemvRuns / kQuads;

// One token times kGemvRuns runs of rows. In `multiply_strip` it would fill one quad of each vector, and so
// take longer than reading. Here each quad has another row, and the sums have the same order as there.
template <class Op>
void gemv_bfloat16(const TokenQuads<Op>& token, Matrix<const BFloat16> runs, float* out) {
    constexpr Index kDepth = kNtDepth * kPerWord<Op>;
    const Index run = runs.rows / kGemvRuns, stride = run * runs.stride * sizeof(BFloat16);
    for (Index r = 0; r < run; ++r) {
        Vec totals;
        for (Index k = 0; k < runs.columns; k += kDepth) {
            Vec sums[4] = {};
            for (Index line = k; line < std::min(k + kDepth, runs.columns); line += kGemvDepth) {
                prefetch_rows<kGemvRuns, kRunLevel>(runs.row(r) + line, kRunLookahead * kLanes / kGemvRuns,
                                                    stride);
                TURNOUT_UNROLL
                for (int i = 0; i < kGemvSums; ++i) {
                    const std::byte* from =
                        opaque(reinterpret_cast<const std::byte*>(runs.row(r) + line) + i * stride);
                    TURNOUT_UNROLL
                    for (Index c = 0; c < kGemvDepth; c += 8) {
                        const Vec eights = load_quads(from + c * sizeof(BFloat16), kGemvSums * stride);
                        const auto features = [&](Index first) TURNOUT_INLINE_LAMBDA {
                            return broadcast<4>(
                                reinterpret_cast<const float*>(token.at(0, line + c + first)));
                        };
                        if constexpr (kPerWord<Op> == 2) {
                            sums[i] = multiply_add<Op>(eights, features(0), sums[i]);
                        } else {
                            sums[i] = fma(half_of_quads<0>(eights), features(0), sums[i]);
                            sums[i] = fma(half_of_quads<1>(eights), features(4), sums[i]);
                        }
                    }
                }
            }
            const Vec part = quad_totals(sums[0], sums[1], sums[2], sums[3]);
            totals = k == 0 ? part : part + totals;
        }
        for (int i = 0; i < kGemvRuns; ++i) out[i * run + r] = totals[i / kGemvSums * 4 + i % kGemvSums];
    }
}

// Sets `out` to tokens * panels, or adds that to it.
template <class Op>
TURNOUT_NOINLINE void multiply_panels(Matrix<Op> tokens, const ColumnPanels<Op>& panels, Matrix<float> out,
                                      bool add, Prefetcher& prefetcher) {
    for (Index token = 0, size; token < tokens.rows; token += size) {
        size = next_tile_size(tokens.rows - token, kOuterTile.rows);
        with_constant<kOuterTile.rows>(size, [&]<int Rows>() TURNOUT_INLINE_LAMBDA {
            const float* rows[Rows];
            for (int r = 0; r < Rows; ++r) rows[r] = reinterpret_cast<const float*>(tokens.row(token + r));
            for (Index column = 0; column < out.columns; column += kPanelWidth) {
                const Index vectors = ceil_div(out.columns - column, kLanes);
                with_constant<kOuterTile.vectors>(vectors, [&]<int Vectors>() TURNOUT_INLINE_LAMBDA {
                    tile<Op, 1, 1, kPanelWidth, Rows, Vectors>(
                        rows, panels.at(0, column), kLanes, panels.steps, prefetcher,
                        [&](const auto& sums) TURNOUT_INLINE_LAMBDA {
                            TURNOUT_UNROLL
                            for (int r = 0; r < Rows; ++r) {
                                TURNOUT_UNROLL
                                for (int v = 0; v < Vectors; ++v) {
                                    float* to = out.row(token + r) + column + v * kLanes;
                                    store(to, add ? sums[r][v] + load(to) : sums[r][v]);
                                }
                            }
                        });
                });
            }
        });
    }
}

template <class T>
class VectorUnit {
    using Op = Operand<T>;

    // Whole strips both for the micro-kernel and for `dequantize`.
    static constexpr Index kRowUnit = std::max<Index>(kDotTile.rows, kDequantizedRows);

  public:
    static constexpr Index kScratchBytes = 4 * (std::max(kBlockRows, kNnDepth) + 16) * (kBlockColumns + 16);
    static constexpr Index kGroupUnit = kDotTile.vectors * kQuads, kGradientRowUnit = kOuterTile.rows;
    static constexpr Index kBeatsInt8From = std::numeric_limits<Index>::max();

    using Tokens = TokenQuads<Op>;
    using LeftPanels = Panels<Op, kRowPanelWidth>;
    using RightPanels = ColumnPanels<Op>;

    static Region first_read(Index tokens, const Weights& weights) {
        return is_streamed(tokens, weights) ? Region{} : weights.region(0, rows_per_block(tokens, weights));
    }

    // out = tokens * transpose(weights), reading the weights where they lie. `next` is prefetched last.
    static void gemm_nt(const Tokens& tokens, const Weights& weights, Matrix<float> out, Region next,
                        std::byte* scratch) {
        constexpr Index kDepth = kNtDepth * kPerWord<Op>;
        const Range all_rows{0, weights.rows}, all_depth{0, weights.columns};
        const Index block_rows = rows_per_block(tokens.tokens, weights);
        const Index height =
            weights.format && weights.format->row_format == RowFormat::kNone ? kRowUnit : kDotTile.rows;
        const Index prefetches_per_strip = ceil_div(tokens.vectors(), kDotTile.vectors) *
                                           (weights.columns / (Tokens::kPerQuad * kStepsPerPrefetch));
        const Matrix<Op> copy = Carver{scratch}.matrix<Op>(kRowUnit, kDepth);

        Index first = is_streamed(tokens.tokens, weights) ? multiply_streamed(tokens, weights, out, copy) : 0;
        for (; first < weights.rows; first += block_rows) {
            const Range block = all_rows.block(first, block_rows);
            Prefetcher prefetcher(block.end < weights.rows ? weights.region(block.end, block_rows) : next,
                                  ceil_div(block.size(), kDotTile.rows) * prefetches_per_strip);
            for (Index k = 0; k < weights.columns; k += kDepth) {
                for (Index r = block.begin; r < block.end; r += height) {
                    const Range rows = block.block(r, height);
                    multiply_rows(tokens, weights, rows, all_depth.block(k, kDepth), out.slice_columns(rows),
                                  copy, prefetcher);
                }
            }
        }
    }

    static Region nn_first_read(const Weights& weights) {
        return weights.region(Range{0, weights.rows}.block(0, kNnDepth * kPerWord<Op>),
                              Range{0, weights.columns}.block(0, kBlockColumns));
    }

    // Sets `out` to tokens * weights[:, all_columns], or adds that to it. The rows of `tokens` go on with a
    // finite value up to a whole word.
    static void gemm_nn(Matrix<Op> tokens, const Weights& weights, Range all_columns, Matrix<float> out,
                        bool add, std::byte* scratch) {
        for_each_weight_block(
            weights, all_columns, kNnDepth * kPerWord<Op>, kBlockColumns,
            [&](Range depth, Range columns, Region next) {
                Carver memory{scratch};
                const RightPanels panels(memory, depth.size(), columns.size());
                pack_weights<T>(weights, depth, columns, panels, memory);
                const Index tiles =
                    ceil_div(tokens.rows, kOuterTile.rows) * ceil_div(columns.size(), kPanelWidth);
                Prefetcher prefetcher(next, tiles * (panels.steps / kStepsPerPrefetch));
                const Range place{columns.begin - all_columns.begin, columns.end - all_columns.begin};
                multiply_panels(tokens.slice_columns(depth), panels, out.slice_columns(place),
                                add || depth.begin > 0, prefetcher);
            });
    }

    // out[rows] = transpose(left)[rows] * right, summed over tokens and rounded once. `rows` starts on a
    // multiple of kGradientRowUnit. With `streaming`, the rows of `out` are aligned to cache lines and bypass
    // them.
    static void gemm_tn(const LeftPanels& left, const RightPanels& right, Range rows, Matrix<T> out,
                        bool streaming, Region next, std::byte* scratch) {
        const bool is_one_sum = left.steps <= kTnDepth;
        // Streaming part of a cache line is slow, so narrow tiles wait until their rows are complete.
        const bool streams_tiles = streaming && is_one_sum && kPanelWidth * sizeof(T) >= kLineBytes;
        constexpr int kRows = kOuterTile.rows;
        const Range all_steps{0, left.steps}, all_columns{0, out.columns};
        const Matrix<float> partial = Carver{scratch}.matrix<float>(kBlockRows, kBlockColumns);
        Prefetcher prefetcher(next, ceil_div(rows.size(), kRows) * ceil_div(out.columns, kPanelWidth) *
                                        (left.steps / kStepsPerPrefetch));

        const auto multiply_block = [&](Range block, Range columns, Range steps) {
            for (Index row = block.begin; row < block.end; row += kRows) {
                const Index first = is_one_sum ? 0 : row - block.begin;  // the same rows stay in L1
                const float* words = left.at(steps.begin, row);
                const float* strip[kRows];
                for (int r = 0; r < kRows; ++r) strip[r] = words + r;
                for (Index column = columns.begin; column < columns.end; column += kPanelWidth) {
                    const Index vectors = ceil_div(columns.end - column, kLanes);
                    with_constant<kOuterTile.vectors>(vectors, [&]<int Vectors>() TURNOUT_INLINE_LAMBDA {
                        tile<Op, 1, kRowPanelWidth, kPanelWidth, kRows, Vectors>(
                            strip, right.at(steps.begin, column), kLanes, steps.size(), prefetcher,
                            [&](const auto& sums) TURNOUT_INLINE_LAMBDA {
                                if (streams_tiles && row + kRows <= block.end) {
                                    T* to = out.row(row) + column;
                                    TURNOUT_UNROLL
                                    for (int r = 0; r < kRows; ++r, to += out.stride) {
                                        TURNOUT_UNROLL
                                        for (int v = 0; v < Vectors; ++v) stream(to + v * kLanes, sums[r][v]);
                                    }
                                    return;
                                }
                                TURNOUT_UNROLL
                                for (int r = 0; r < kRows; ++r) {
                                    float* to = partial.row(first + r) + (column - columns.begin);
                                    TURNOUT_UNROLL
                                    for (int v = 0; v < Vectors; ++v, to += kLanes) {
                                        store(to, steps.begin > 0 ? sums[r][v] + load(to) : sums[r][v]);
                                    }
                                }
                            });
                    });
                }
                if (steps.end < left.steps || (streams_tiles && row + kRows <= block.end)) continue;
                for (Index r = row; r < std::min(row + kRows, block.end); ++r)
                    round_row(partial.row(first + r - row), columns.size(), out.row(r) + columns.begin,
                              streaming);
            }
        };
        for (Index c = 0; c < out.columns; c += kBlockColumns) {
            for (Index r = rows.begin; r < rows.end; r += kBlockRows) {
                for (Index s = 0; s < left.steps; s += kTnDepth) {
                    multiply_block(rows.block(r, kBlockRows), all_columns.block(c, kBlockColumns),
                                   all_steps.block(s, kTnDepth));
                }
            }
        }
        if (streaming) finish_streaming();
    }

  private:
    // While all tokens fit in L2, few rows keep the prefetcher close. Otherwise many rows share each block
    // of tokens that is brought there.
    static Index rows_per_block(Index tokens, const Weights& weights) {
        if (tokens * weights.columns * Index(sizeof(Op)) > kL2Share) return 64;
        return round_up(ceil_div(kLookahead, weights.row_bytes), weights.format ? kRowUnit : kDotTile.rows);
    }

    // Whether one tile takes all tokens, so that the weights are read in runs and not prefetched in blocks.
    static bool is_streamed(Index tokens, const Weights& weights) {
        return !weights.format && tokens <= kGroupUnit;
    }

    // Returns the first row that it has left over.
    static Index multiply_streamed(const Tokens& tokens, const Weights& weights, Matrix<float> out,
                                   Matrix<Op> copy) {
        if constexpr (std::is_same_v<T, BFloat16>) {
            if (tokens.tokens == 1 && weights.columns % kGemvDepth == 0)
                return for_each_set_of_runs(weights, kGemvRuns, [&](Range rows) {
                    gemv_bfloat16(tokens, weights.unquantised<T>().slice_rows(rows), out.data + rows.begin);
                });
        }
        return for_each_set_of_runs(weights, kDotTile.rows, [&](Range rows) {
            multiply_runs(tokens, weights.slice_rows(rows), out.slice_columns(rows), copy);
        });
    }

    static void multiply_runs(const Tokens& tokens, const Weights& runs, Matrix<float> out, Matrix<Op> copy) {
        constexpr Index kRows = kDotTile.rows, kDepth = kNtDepth * kPerWord<Op>;
        const Index run = runs.rows / kRows;
        Prefetcher none({}, 1);
        Weights strip = runs;
        strip.stride *= run;
        float sums[kGroupUnit][kRows];
        for (Index r = 0; r < run; ++r, strip.data += runs.stride) {
            for (Index k = 0; k < runs.columns; k += kDepth)
                multiply_rows(tokens, strip, {0, kRows}, Range{0, runs.columns}.block(k, kDepth),
                              {sums[0], out.rows, kRows, kRows}, copy, none);
            for (Index t = 0; t < out.rows; ++t) {
                for (Index i = 0; i < kRows; ++i) out.row(t)[i * run + r] = sums[t][i];
            }
        }
    }

    static TURNOUT_INLINE void multiply_rows(const Tokens& tokens, const Weights& weights, Range rows,
                                             Range depth, Matrix<float> out, Matrix<Op> copy,
                                             Prefetcher& prefetcher) {
        if (weights.format) {
            dequantize(weights.slice_rows(rows), depth, copy);
        } else {
            const Matrix<const T> stored = weights.unquantised<T>().slice_rows(rows).slice_columns(depth);
            // For few tokens each tile casts the weights in registers. For many, a copy in L1 costs less.
            const bool cast_once = !std::is_same_v<T, Op> && tokens.vectors() > kDotTile.vectors;
            // The copy also pads rows that end in the middle of a quad.
            if (!cast_once && depth.size() % Tokens::kPerQuad == 0)
                return multiply_strip(tokens, stored, depth, out, prefetcher);
            for (Index i = 0; i < stored.rows; ++i) copy_row(stored.row(i), stored.columns, copy.row(i));
        }
        for (Index r = 0; r < rows.size(); r += kDotTile.rows) {
            const Range strip = Range{0, rows.size()}.block(r, kDotTile.rows);
            multiply_strip(tokens, copy.slice_rows(strip).read_only(), depth, out.slice_columns(strip),
                           prefetcher);
        }
    }
};

}  // namespace turnout
