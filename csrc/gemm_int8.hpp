// The NT GEMM of int8 tokens and integer weights of any format.
//
// Each 32 products are summed exactly, and the blocks are added in order in float32. So a token has the
// same bits alone and in a batch, although one token takes a GEMV and several take the GEMM.
#pragma once

#include "int8_tokens.hpp"
#include "integer_formats.hpp"

namespace turnout {

// Unpacks `columns` of a strip of at most kLanes rows.
template <class F>
void unpack_strip(const Weights& strip, Range columns, CodeBlock* blocks) {
    if (strip.rows < kLanes) [[unlikely]] {
        // A stride of 0 puts one row into every lane, and reads nothing past the matrix.
        const Index count = ceil_div(columns.size(), F::kValues) * (F::kValues / kBlock);
        std::fill_n(blocks, count, CodeBlock{});
        CodeBlock copies[kSpan / kBlock];
        for (Index r = 0; r < strip.rows; ++r) {
            Weights repeated = strip;
            repeated.data = strip.row(r), repeated.stride = 0, repeated.rows = kLanes;
            unpack_strip<F>(repeated, columns, copies);
            for (Index word = r; word < count * Index(sizeof(CodeBlock) / 4); word += kLanes)
                std::memcpy(reinterpret_cast<float*>(blocks) + word, reinterpret_cast<float*>(copies) + word,
                            4);
        }
        return;
    }
    F::unpack_columns({strip.data, strip.stride}, strip.columns, columns,
                      [&](const CodeBlock& block) TURNOUT_INLINE_LAMBDA {
                          TURNOUT_UNROLL
                          for (int w = 0; w < kBlock / 4; ++w) blocks->codes[w] = block.codes[w];
                          TURNOUT_UNROLL
                          for (int half = 0; half < 2; ++half)
                              blocks->scale[half] = block.scale[half],
                              blocks->offset[half] = block.offset[half];
                          ++blocks;
                      });
}

// All that the micro-kernel needs to know of a format, so that formats share its code.
struct Scheme {
    int words;  // of codes that share a scale
    int chain;  // of those, how many may be summed before the sums are extended to 32 bits
    bool has_8_bit_codes, has_scale_per_row;
};

// With kSumsBytesIn16Bits, whole-byte codes could overflow a sum at once. So their tokens are rounded on a
// slightly coarser scale, on which the four values that meet in one sum add up to at most 128 of each sign.
constexpr int kChainOf8BitCodes = 2;

template <class F>
constexpr Scheme scheme_of() {
    const int words = F::kGroup / 4, safe = std::bit_floor(32767u / (2 * 127 * F::kLargestCode));
    const bool has_8_bit_codes = F::kLargestCode > 127;
    const int chain = !kSumsBytesIn16Bits ? words
                      : has_8_bit_codes   ? kChainOf8BitCodes
                                          : std::min(words, safe);
    return {words, chain, has_8_bit_codes, F::kHasScalePerRow};
}

// The micro-kernel: adds one block of Strips x kLanes weight rows, times one block of Tokens tokens, to
// `sums`. With a scale per row, it leaves that scale out.
template <Scheme S, int Strips, int Tokens>
TURNOUT_INLINE void multiply_block(const CodeBlock (&weights)[Strips], const TokenBlock* tokens,
                                   Vec (&sums)[Tokens][Strips]) {
    constexpr int kChains = S.words / S.chain;
    constexpr bool kRecentre = kReadsCodesAsSigned && S.has_8_bit_codes;
    const auto for_each_sum = [](auto body) TURNOUT_INLINE_LAMBDA {
        TURNOUT_UNROLL
        for (int t = 0; t < Tokens; ++t) {
            TURNOUT_UNROLL
            for (int s = 0; s < Strips; ++s) body(t, s);
        }
    };
    TURNOUT_UNROLL
    for (int half = 0; half < kBlock / 4 / S.words; ++half) {
        Bits exact[Tokens][Strips] = {};
        TURNOUT_UNROLL
        for (int chain = 0; chain < kChains; ++chain) {
            Bits partial[Tokens][Strips] = {};
            TURNOUT_UNROLL
            for (int link = 0; link < S.chain; ++link) {
                const int w = half * S.words + link * kChains + chain;
                for_each_sum([&](int t, int s) TURNOUT_INLINE_LAMBDA {
                    const Bits codes = weights[s].codes[w] ^ each_byte(kRecentre ? 128 : 0);
                    partial[t][s] = in_order(
                        add_byte_products(partial[t][s], codes, splat_word(tokens[t].codes + 4 * w)));
                });
            }
            for_each_sum([&](int t, int s) TURNOUT_INLINE_LAMBDA {
                exact[t][s] = in_order(exact[t][s] + in_32_bits(partial[t][s]));
            });
        }
        for_each_sum([&](int t, int s) TURNOUT_INLINE_LAMBDA {
            const Vec products = to_floats(exact[t][s]), token_scale = splat(tokens[t].scale);
            if constexpr (S.has_scale_per_row) {
                sums[t][s] = fma(products, token_scale, sums[t][s]);
            } else {
                const Vec scale = weights[s].scale[half];
                const Vec offset =
                    kRecentre ? fma(scale, splat(128), weights[s].offset[half]) : weights[s].offset[half];
                const float token_sum = S.words == 8 ? tokens[t].sum : tokens[t].half_sums[half];
                sums[t][s] = fma(products, scale * token_scale, fma(offset, splat(token_sum), sums[t][s]));
            }
        });
    }
}

// VNNI's sums form one long chain, so several tokens must be in flight.
constexpr int kInt8Tokens = kSumsBytesIn16Bits ? 2 : 4;

using CodePanel = CodeBlock[kInt8Strips][kSpan / kBlock];

// Adds the unpacked `columns` times all tokens to `out`.
template <Scheme S, int Strips>
TURNOUT_NOINLINE void multiply_panel(const CodePanel& panel, Range columns, const Int8Tokens& tokens,
                                     Matrix<float> out, Prefetcher& shared_prefetcher) {
    Prefetcher prefetcher = shared_prefetcher;  // a copy stays in registers
    const TokenBlock* token = tokens.at(columns.begin);
    for (Index b = 0; b < ceil_div(columns.size(), kBlock); ++b) {
        CodeBlock weights[Strips];
        TURNOUT_UNROLL
        for (int s = 0; s < Strips; ++s) weights[s] = panel[s][b];
        float* row = out.data;
        const auto multiply = [&]<int Tokens>() TURNOUT_INLINE_LAMBDA {
            Vec sums[Tokens][Strips];
            TURNOUT_UNROLL
            for (int i = 0; i < Tokens * Strips; ++i)
                sums[i / Strips][i % Strips] = load(row + i / Strips * out.stride + i % Strips * kLanes);
            multiply_block<S>(weights, token, sums);
            TURNOUT_UNROLL
            for (int i = 0; i < Tokens * Strips; ++i)
                store(row + i / Strips * out.stride + i % Strips * kLanes, sums[i / Strips][i % Strips]);
            token += Tokens, row += Tokens * out.stride;
        };
        Index left = out.rows;
        for (; left >= kInt8Tokens; left -= kInt8Tokens) {
            prefetcher.advance();
            multiply.template operator()<kInt8Tokens>();
        }
        if (left > 0) prefetcher.advance();
        for (; left > 0; --left) multiply.template operator()<1>();
    }
    shared_prefetcher = prefetcher;
}

// One token times kLanes runs of rows. The codes go from the unpacking to the micro-kernel in registers.
template <class F>
TURNOUT_NOINLINE void gemv_runs(const Weights& runs, const TokenBlock* token_blocks, float start,
                                float* out) {
    const Index columns = runs.columns, run = runs.rows / kLanes, stride = run * runs.stride;
    // Each run is prefetched once in two blocks. Scales at the end of a row are needed at its start.
    constexpr Index kBlockBytes = F::row_bytes(kSpan) / (kSpan / kBlock);
    const Index lead = kRunLookahead + (F::kScalesFollowCodes ? runs.row_bytes : 0);
    for (Index line = 0; line < lead; line += kLineBytes)
        prefetch_rows<kLanes, kRunLevel>(runs.data, line, stride);
    for (Index r = 0; r < run; ++r) {
        const Rows rows{runs.row(r), stride};
        const TokenBlock* token = token_blocks;
        Vec sums[1][1] = {{splat(start)}};
        Index ahead = lead, other_half = kLanes / 2 * stride;
        F::unpack_columns(rows, columns, {0, columns}, [&](const CodeBlock& block) TURNOUT_INLINE_LAMBDA {
            prefetch_rows<kLanes / 2, kRunLevel>(rows.data, ahead, stride);
            ahead += kBlockBytes + other_half, other_half = -other_half;
            multiply_block<scheme_of<F>()>({block}, token++, sums);
        });
        if constexpr (F::kHasScalePerRow) sums[0][0] *= F::row_scales(rows, columns);
        for (int lane = 0; lane < kLanes; ++lane) out[lane * run + r] = sums[0][0][lane];
    }
}

// Up to kInt8Strips strips times all tokens. Each token's sums begin at its value in `starts`.
template <Scheme S>
TURNOUT_NOINLINE void gemm_strips(const Int8Tokens& tokens, const Weights& weights, const float* starts,
                                  Matrix<float> out, Region next, CodePanel& panel) {
    const Range all_rows{0, weights.rows}, all_columns{0, weights.columns};
    Prefetcher prefetcher(next, ceil_div(weights.columns, kBlock) * ceil_div(tokens.tokens, kInt8Tokens));
    with_constant<kInt8Strips>(ceil_div(weights.rows, kLanes), [&]<int Strips>() {
        for (Index t = 0; t < out.rows; ++t) {
            for (int s = 0; s < Strips; ++s) store(out.row(t) + s * kLanes, splat(starts[t]));
        }
        for (Index c = 0; c < weights.columns; c += kSpan) {
            const Range columns = all_columns.block(c, kSpan);
            for (int s = 0; s < Strips; ++s)
                weights.format->unpack(weights.slice_rows(all_rows.block(s * kLanes, kLanes)), columns,
                                       panel[s]);
            multiply_panel<S, Strips>(panel, columns, tokens, out, prefetcher);
        }
        for (Index t = 0; S.has_scale_per_row && t < out.rows; ++t) {
            for (int s = 0; s < Strips; ++s)
                store(out.row(t) + s * kLanes, load(out.row(t) + s * kLanes) * panel[s][0].scale[0]);
        }
    });
}

// out = tokens * transpose(weights). `next` is prefetched last.
template <class F>
void gemm_int8(const Int8Tokens& tokens, const Weights& weights, Matrix<float> out, Region next,
               std::byte* scratch) {
    Carver memory{scratch};
    CodePanel& panel = *memory.take<CodePanel>(1);
    // With one scale per row, the codes' offset of 128 can be taken off once, and not in every block.
    float* starts = memory.take<float>(tokens.tokens);
    std::fill_n(starts, tokens.tokens, 0.f);
    for (Index c = 0; F::kHasScalePerRow && !kReadsCodesAsSigned && c < weights.columns; c += kBlock) {
        for (Index t = 0; t < tokens.tokens; ++t) starts[t] -= 128 * tokens.at(c)[t].sum;
    }
    Index first = 0;
    if (tokens.tokens == 1) {
        first = for_each_set_of_runs(weights, kLanes, [&](Range rows) {
            gemv_runs<F>(weights.slice_rows(rows), tokens.blocks, starts[0], out.data + rows.begin);
        });
    }
    for (constexpr Index kHeight = kInt8Strips * kLanes; first < weights.rows; first += kHeight) {
        const Range rows = Range{0, weights.rows}.block(first, kHeight);
        const Region ahead = rows.end < weights.rows ? weights.region(rows.end, kHeight) : next;
        gemm_strips<scheme_of<F>()>(tokens, weights.slice_rows(rows), starts, out.slice_columns(rows), ahead,
                                    panel);
    }
}

}  // namespace turnout
