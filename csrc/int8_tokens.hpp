// Tokens rounded to int8, with a scale for each 32 features, so that an outlier coarsens only its block.
#pragma once

#include "weights.hpp"

namespace turnout {

// The strips of kLanes weight rows whose block stays in registers while all tokens pass.
#if defined(__AVX512F__) || defined(TURNOUT_NEON)
constexpr int kInt8Strips = 2;
#else
constexpr int kInt8Strips = 1;
#endif

struct TokenBlock {
    std::int8_t codes[kBlock];
    float scale;
    float sum, half_sums[2];  // of scale * code: what a weight format's offsets multiply
};

// Stored block by block, so that the micro-kernel reads all tokens of a block in one run:
//
//   features 0-31: token 0, token 1, ...    features 32-63: token 0, token 1, ...
struct Int8Tokens {
    static constexpr Index kTokenUnit = 1;

    Index tokens;
    bool for_8_bit_codes;  // whether the weights' codes take a whole byte
    TokenBlock* blocks;

    Int8Tokens(Carver& memory, Index tokens, Index features, bool for_8_bit_codes)
        : tokens(tokens),
          for_8_bit_codes(for_8_bit_codes),
          blocks(memory.take<TokenBlock>(tokens * ceil_div(features, kBlock))) {}

    TokenBlock* at(Index feature) const { return blocks + std::size_t(feature) / kBlock * tokens; }

    template <class RowAt>
    void pack(Range rows, Range features, RowAt row_at) const {
        alignas(kLineBytes) float values[kSpan];
        for (Index t = rows.begin; t < rows.end; ++t) {
            for (Index first = features.begin; first < features.end; first += kSpan) {
                const Index count = features.block(first, kSpan).size();
                copy_row(row_at(t) + (first - features.begin), count, values);
                std::fill(values + round_up(count, kLanes), values + round_up(count, kBlock), 0.f);
                quantize(values, ceil_div(count, kBlock), at(first) + t);
            }
        }
    }

  private:
    // In formats.cpp, which is compiled for the processor's integer instructions.
    void quantize(const float* values, Index block_count, TokenBlock* to) const;
};

}  // namespace turnout
