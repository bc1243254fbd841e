// The three GEMMs of a linear map, and the choice of the unit that runs them. With tokens X, weights W
// of [outputs, inputs] and the outputs' gradient dY, in BLAS's names:
//
//   NT   Y  = X * transpose(W)       the forward pass
//   NN   dX = dY * W                 the input gradient
//   TN   dW = transpose(dY) * X      the weight gradient
//
// A unit is one kind of arithmetic, in one file. For the forward pass it provides:
//   Tokens               its layout of a group of tokens, constructed from (Carver&, tokens, features)
//     kTokenUnit         `pack` takes tokens from a multiple of this on
//     pack(tokens, features, row_at)   features start on a multiple of 32; row_at(t) points at the first
//   first_read(tokens, weights)        the memory that the GEMM before it should prefetch
//   gemm_nt(tokens, weights, out, next, scratch)
//   kScratchBytes
// The floating-point unit also provides gemm_nn, gemm_tn and the panels of their operands.
//
// `out` is float32, starts on a multiple of 32 columns and has padded rows. The order of every sum depends
// only on its length, so neither the threads nor the rest of the batch can change a token's result, as long
// as it stays on one unit.
#pragma once

#include <variant>

#include "gemm_vector.hpp"
#include "gemv.hpp"
#include "int8_tokens.hpp"
#ifdef TURNOUT_AMX
#include "gemm_amx.hpp"
#endif

namespace turnout {

#ifdef TURNOUT_AMX
template <class T>
using FloatUnit = std::conditional_t<std::is_same_v<T, BFloat16>, AmxUnit, VectorUnit<T>>;
#else
template <class T>
using FloatUnit = VectorUnit<T>;
#endif

// Its GEMM is in gemm_int8.hpp, and is reached through the table of formats.
struct Int8Unit {
    using Tokens = Int8Tokens;

    static Region first_read(Index tokens, const Weights& weights) {
        return tokens == 1 ? Region{} : weights.region(0, kInt8Strips * kLanes);
    }
    static void gemm_nt(const Tokens& tokens, const Weights& weights, Matrix<float> out, Region next,
                        std::byte* scratch) {
        weights.format->gemm_int8(tokens, weights, out, next, scratch);
    }
};

// Larger groups would gain nothing, and this bounds scratch memory whatever the batch.
constexpr Index kLargestGroup = 192;
// The outputs of an NT GEMM may be cut at multiples of this.
constexpr Index kOutputUnit = kBlock;
// Those of an NN GEMM at multiples of this, and of the weights' `column_unit`.
constexpr Index kInputUnit = 64;

// Per-thread memory that any one GEMM may use. The int8 unit needs far less than the others.
template <class T>
constexpr Index kGemmScratch = std::max(FloatUnit<T>::kScratchBytes, GemvUnit<T>::kScratchBytes);

// A group of tokens, packed for the unit that suits their number and the weights that they will meet.
template <class T>
class PackedTokens {
  public:
    // Both matrices take the same tokens: the gate and the up rows, or one matrix twice.
    PackedTokens(Carver& memory, Index tokens, const Weights& first, const Weights& second)
        : packed_(choose(memory, tokens, first, second)) {}

    Index token_unit() const {
        return std::visit([](const auto& on) { return on.tokens.kTokenUnit; }, packed_);
    }

    template <class RowAt>
    void pack(Range tokens, Range features, RowAt row_at) const {
        std::visit([&](const auto& on) { on.tokens.pack(tokens, features, row_at); }, packed_);
    }

    // out = tokens * transpose(weights). `next` is prefetched last.
    void gemm_nt(const Weights& weights, Matrix<float> out, Region next, std::byte* scratch) const {
        std::visit(
            [&]<class Unit>(const On<Unit>& on) { Unit::gemm_nt(on.tokens, weights, out, next, scratch); },
            packed_);
    }

    // What the GEMM of this many tokens and these weights reads first.
    static Region first_read(Index tokens, const Weights& weights) {
        if (takes_int8(tokens, weights)) return Int8Unit::first_read(tokens, weights);
        if (GemvUnit<T>::suits(tokens, weights)) return GemvUnit<T>::first_read(tokens, weights);
        return FloatUnit<T>::first_read(tokens, weights);
    }

  private:
    template <class Unit>
    struct On {
        typename Unit::Tokens tokens;
    };
    using Packed = std::variant<On<FloatUnit<T>>, On<GemvUnit<T>>, On<Int8Unit>>;

    static bool takes_int8(Index tokens, const Weights& weights) {
        return weights.int8_activations && tokens < FloatUnit<T>::kBeatsInt8From;
    }

    static Packed choose(Carver& memory, Index tokens, const Weights& first, const Weights& second) {
        const Index features = first.columns;
        if (takes_int8(tokens, first) && takes_int8(tokens, second)) {
            const bool for_8_bit_codes = first.format->has_8_bit_codes || second.format->has_8_bit_codes;
            return On<Int8Unit>{{memory, tokens, features, for_8_bit_codes}};
        }
        if (GemvUnit<T>::suits(tokens, first) && GemvUnit<T>::suits(tokens, second))
            return On<GemvUnit<T>>{{memory, tokens, features}};
        return On<FloatUnit<T>>{{memory, tokens, features}};
    }

    Packed packed_;
};

}  // namespace turnout
