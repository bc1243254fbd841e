// The table of quantised formats, and all code that uses the processor's integer instructions.
#include "gemm_int8.hpp"
#include "row_formats.hpp"

namespace turnout {
namespace {

template <class F>
constexpr Format integer_format(std::string_view name, RowFormat row_format = RowFormat::kNone) {
    return {name,
            F::kValues,
            F::kBytes,
            F::row_bytes,
            F::kHasRaggedRows,
            row_format,
            unpack_strip<F>,
            gemm_int8<F>,
            scheme_of<F>().has_8_bit_codes};
}

template <class F>
constexpr Format float_format(std::string_view name, RowFormat row_format) {
    return {name, kBlock, kBlock, F::row_bytes, true, row_format, nullptr, nullptr, false};
}

constexpr Format kFormats[] = {
    integer_format<Int8>("int8", RowFormat::kInt8),
    integer_format<Int4>("int4", RowFormat::kInt4),
    float_format<Mxfp8Rows>("mxfp8", RowFormat::kMxfp8),
    float_format<Fp8Rows>("fp8", RowFormat::kFp8),
    integer_format<Q8_0>("Q8_0"),
    integer_format<Q4_0>("Q4_0"),
    integer_format<Q4_1>("Q4_1"),
    integer_format<Q5_0>("Q5_0"),
    integer_format<Q5_1>("Q5_1"),
    integer_format<Q2_K>("Q2_K"),
    integer_format<Q3_K>("Q3_K"),
    integer_format<Q4_K>("Q4_K"),
    integer_format<Q5_K>("Q5_K"),
    integer_format<Q6_K>("Q6_K"),
    integer_format<Iq4Nl>("IQ4_NL"),
    integer_format<Iq4Xs>("IQ4_XS"),
    integer_format<Mxfp4>("MXFP4"),
};

constexpr int kBlockVectors = kBlock / kLanes;

// The magnitude that a block's code of 127 stands for. It is found on the bits, so that NaN wins.
TURNOUT_INLINE Vec full_scale(const Vec (&x)[kBlockVectors], bool for_8_bit_codes) {
    const auto larger = [](Ints a, Ints b) TURNOUT_INLINE_LAMBDA { return a > b ? a : b; };
    const auto size = [](Vec v) TURNOUT_INLINE_LAMBDA { return (Ints)v & 0x7fffffff; };
    Ints peak{};
    for (int i = 0; i < kBlockVectors / 2; ++i) {
        const Vec a = x[i], b = x[i + kBlockVectors / 2];
        if (kSumsBytesIn16Bits && for_8_bit_codes) {
            // Features 2j, 2j + 1, 2j + 16 and 2j + 17 meet in one 16-bit sum. The total of their positive
            // values, or of their negative ones, is (|sum| + the sum of magnitudes) / 2 at most. Rounding
            // adds up to a half to each of the four, which leaves 126 of the 128 that fit.
            static_assert(kChainOf8BitCodes == 2);
            const auto with_neighbour = [](Vec v) TURNOUT_INLINE_LAMBDA {
                return v + shuffle_quads<1, 0, 3, 2>(v, v);
            };
            const Vec twice = (Vec)size(with_neighbour(a + b)) + with_neighbour((Vec)size(a) + (Vec)size(b));
            peak = larger(peak, size(twice * (0.5f * 127 / 126)));
        } else {
            peak = larger(peak, larger(size(a), size(b)));
        }
    }
    return (Vec)across_lanes(peak, larger);
}

}  // namespace

std::span<const Format> formats() { return kFormats; }

void Int8Tokens::quantize(const float* values, Index block_count, TokenBlock* to) const {
    constexpr float kRoundToInteger = 0x1.8p23f, kSmallest = 0x1p-120f;  // below that, 127 / peak overflows
    for (Index b = 0; b < block_count; ++b, values += kBlock, to += tokens) {
        Vec x[kBlockVectors], halves[2] = {};
        for (int i = 0; i < kBlockVectors; ++i) x[i] = load(values + i * kLanes);
        const float peak = full_scale(x, for_8_bit_codes)[0], scale = peak * (1.f / 127);
        const Vec inverse = splat(127 / std::max(peak, kSmallest));
        TURNOUT_UNROLL
        for (int i = 0; i < kBlockVectors; ++i) {
            const Vec shifted = fma(x[i], inverse, splat(kRoundToInteger));  // its low byte is the code
            write(to->codes + i * kLanes, low_bytes((Bits)shifted));
            halves[2 * i / kBlockVectors] += shifted - kRoundToInteger;
        }
        const Vec totals = quad_totals(halves[0] + halves[1], halves[0], halves[1], Vec{});
        const Quad sums = sum_of_quads(totals) * scale;
        write(&to->scale, Quad{scale, sums[0], sums[1], sums[2]});
    }
}

}  // namespace turnout
