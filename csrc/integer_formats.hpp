// The integer weight formats: Turnout's int8 and int4, and the block formats of llama.cpp.
//
// Each is one function that unpacks a block of one row into codes, scales and offsets (see CodeBlock).
// It reads like scalar code on 32-bit words, and runs on kLanes rows at once. A format also states:
//   kValues, kBytes  the weights and the bytes of a block
//   kGroup           the weights that share a scale: 16 or 32
//   kLargestCode     which decides how many products fit in a 16-bit sum
#pragma once

#include "simd_bytes.hpp"
#include "weights.hpp"

namespace turnout {

// The same place in kLanes rows.
struct Rows {
    const std::byte* data;
    Index stride;

    Rows operator+(Index offset) const { return {data + offset, stride}; }
    // The four words at `offset`. All 16 bytes must belong to the row, even if fewer are used.
    TURNOUT_INLINE FourColumns words(Index offset) const { return load_columns(data + offset, stride); }
    TURNOUT_INLINE EightColumns eight_words(Index offset) const {
        return load_eight_columns(data + offset, stride);
    }
};

// A copy of a row's last bytes, padded with zeros, from which whole words can be read.
struct PaddedRows {
    std::byte bytes[kLanes][kBlock] = {};

    PaddedRows(Rows rows, Index count) {
        for (int r = 0; r < kLanes; ++r) std::memcpy(bytes[r], rows.data + r * rows.stride, count);
    }
    Rows rows() const { return {bytes[0], kBlock}; }
};

// A block whose word w has the codes code_at(w).
template <class CodeAt>
TURNOUT_INLINE CodeBlock code_block(CodeAt code_at, Vec scale, Vec offset, Vec scale_2, Vec offset_2) {
    return {{code_at(0), code_at(1), code_at(2), code_at(3), code_at(4), code_at(5), code_at(6), code_at(7)},
            {scale, scale_2},
            {offset, offset_2}};
}

template <class CodeAt>
TURNOUT_INLINE CodeBlock code_block(CodeAt code_at, Vec scale, Vec offset) {
    return code_block(code_at, scale, offset, scale, offset);
}

// A block of scale * (code - zero).
template <class CodeAt>
TURNOUT_INLINE CodeBlock centred_block(CodeAt code_at, Vec scale, float zero) {
    return code_block(code_at, scale, scale * -zero);
}

#define TURNOUT_CODES(expression) [&](int w) TURNOUT_INLINE_LAMBDA { return expression; }

// Byte j of 16 holds weight j in its low nibble, and weight j + 16 in its high one.
TURNOUT_INLINE Bits nibbles(const FourColumns& bytes, int w) {
    return byte_field(bytes[w % 4], w / 4 * 4, 15);
}

TURNOUT_INLINE Vec byte_of(Bits words, int byte) { return to_floats(words >> 8 * byte & 255); }
TURNOUT_INLINE Vec signed_byte_of(Bits words, int byte) {
    return to_floats((Bits)((Ints)(words << (24 - 8 * byte)) >> 24));
}

// Blocks that follow each other, each with its own scales.
template <class Derived, Index Values, Index Bytes, Index Group, int LargestCode>
struct BlockFormat {
    static constexpr Index kValues = Values, kBytes = Bytes, kGroup = Group;
    static constexpr int kLargestCode = LargestCode;
    static constexpr bool kHasRaggedRows = false, kScalesFollowCodes = false, kHasScalePerRow = false;

    static constexpr Index row_bytes(Index columns) { return columns / kValues * kBytes; }

    // Calls emit(block) for each 32 of `columns`, in order. They start on a whole block.
    template <class Emit>
    static TURNOUT_INLINE void unpack_columns(Rows rows, Index, Range columns, Emit emit) {
        for (Index b = columns.begin / kValues; b * kValues < columns.end; ++b)
            Derived::unpack(rows + b * kBytes, emit);
    }
};

// float16 d, 32 signed bytes.
struct Q8_0 : BlockFormat<Q8_0, 32, 34, 32, 255> {
    static TURNOUT_INLINE void unpack(Rows block, auto emit) {
        const EightColumns bytes = block.eight_words(2);
        emit(centred_block(TURNOUT_CODES(bytes[w] ^ each_byte(128)), from_float16(block.words(0)[0]), 128));
    }
};

// float16 d, 16 bytes of nibbles.
struct Q4_0 : BlockFormat<Q4_0, 32, 18, 32, 15> {
    static TURNOUT_INLINE void unpack(Rows block, auto emit) {
        const FourColumns bytes = block.words(2);
        emit(centred_block(TURNOUT_CODES(nibbles(bytes, w)), from_float16(block.words(0)[0]), 8));
    }
};

// float16 d, float16 minimum, 16 bytes of nibbles.
struct Q4_1 : BlockFormat<Q4_1, 32, 20, 32, 15> {
    static TURNOUT_INLINE void unpack(Rows block, auto emit) {
        const FourColumns bytes = block.words(4);
        const Bits scales = block.words(0)[0];
        emit(code_block(TURNOUT_CODES(nibbles(bytes, w)), from_float16(scales), from_float16(scales >> 16)));
    }
};

// Bit j of `bits` is the fifth bit of weight j.
TURNOUT_INLINE Bits fifth_bits(Bits bits, int w) {
    const Bits four = bits >> 4 * w & 15;
    return four * 0x02040810 & each_byte(16);  // bit i moves up by 7i + 4
}

// float16 d, 32 fifth bits, 16 bytes of nibbles.
struct Q5_0 : BlockFormat<Q5_0, 32, 22, 32, 31> {
    static TURNOUT_INLINE void unpack(Rows block, auto emit) {
        const FourColumns head = block.words(0), bytes = block.words(6);
        const Bits high = head[0] >> 16 | head[1] << 16;
        emit(
            centred_block(TURNOUT_CODES(nibbles(bytes, w) | fifth_bits(high, w)), from_float16(head[0]), 16));
    }
};

// float16 d, float16 minimum, 32 fifth bits, 16 bytes of nibbles.
struct Q5_1 : BlockFormat<Q5_1, 32, 24, 32, 31> {
    static TURNOUT_INLINE void unpack(Rows block, auto emit) {
        const FourColumns head = block.words(0), bytes = block.words(8);
        emit(code_block(TURNOUT_CODES(nibbles(bytes, w) | fifth_bits(head[1], w)), from_float16(head[0]),
                        from_float16(head[0] >> 16)));
    }
};

constexpr ByteTable shifted_by(int zero, std::array<int, 16> values) {
    ByteTable codes{};
    for (int i = 0; i < 16; ++i) codes[i] = values[i] + zero;
    return codes;
}

// An exponent byte e, 16 bytes of nibbles. A weight is 2^(e - 128) times twice its E2M1 value.
struct Mxfp4 : BlockFormat<Mxfp4, 32, 17, 32, 24> {
    static constexpr ByteTable kCodes =
        shifted_by(12, {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12});

    static TURNOUT_INLINE void unpack(Rows block, auto emit) {
        const FourColumns bytes = block.words(1);
        const Bits exponent = block.words(0)[0] & 255;
        const Bits subnormal = (exponent + 1) << 21;
        const Vec scale = (Vec)((Ints)exponent < 2 ? subnormal : (exponent - 1) << 23);
        emit(centred_block(TURNOUT_CODES(pick_bytes(in_every_quad(kCodes), nibbles(bytes, w))), scale, 12));
    }
};

// The 16 unevenly spaced values of the IQ4 formats.
TURNOUT_INLINE CodeBlock iq4_block(const FourColumns& bytes, Vec scale) {
    static constexpr ByteTable kCodes =
        shifted_by(128, {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113});
    return centred_block(TURNOUT_CODES(pick_bytes(in_every_quad(kCodes), nibbles(bytes, w))), scale, 128);
}

// float16 d, 16 bytes of nibbles.
struct Iq4Nl : BlockFormat<Iq4Nl, 32, 18, 32, 255> {
    static TURNOUT_INLINE void unpack(Rows block, auto emit) {
        emit(iq4_block(block.words(2), from_float16(block.words(0)[0])));
    }
};

// float16 d, the high two bits of 8 scales, their low four bits, 8 times 16 bytes of nibbles.
struct Iq4Xs : BlockFormat<Iq4Xs, 256, 136, 32, 255> {
    static TURNOUT_INLINE void unpack(Rows block, auto emit) {
        const FourColumns head = block.words(0);
        const Vec d = from_float16(head[0]);
        for (int j = 0; j < 8; ++j) {
            const Bits scale = (head[1] >> 4 * j & 15) | (head[0] >> (16 + 2 * j) & 3) << 4;
            emit(iq4_block(block.words(8 + 16 * j), d * to_floats(scale - 32)));
        }
    }
};

// 16 bytes that each hold a 4-bit scale and minimum, 64 bytes of 2-bit codes, float16 d, float16 dmin.
// Each 32 bytes of codes hold four runs of 32 weights, from the low bits up.
struct Q2_K : BlockFormat<Q2_K, 256, 84, 16, 3> {
    static TURNOUT_INLINE void unpack(Rows block, auto emit) {
        const FourColumns scales = block.words(0);
        const Bits factors = block.words(68)[3];
        const Vec d = from_float16(factors), minus_dmin = -from_float16(factors >> 16);
        for (int half = 0; half < 2; ++half) {
            const EightColumns bytes = block.eight_words(16 + 32 * half);
            TURNOUT_UNROLL
            for (int j = 0; j < 4; ++j) {
                const Bits fields = scales[2 * half + j / 2] >> j % 2 * 16;
                const auto field = [&](int n)
                                       TURNOUT_INLINE_LAMBDA { return to_floats(fields >> 4 * n & 15); };
                emit(code_block(TURNOUT_CODES(byte_field(bytes[w], 2 * j, 3)), d * field(0),
                                minus_dmin * field(1), d * field(2), minus_dmin * field(3)));
            }
        }
    }
};

// 32 bytes of third bits, 64 bytes of 2-bit codes as in Q2_K, 16 scales of 6 bits in 12 bytes, float16 d.
struct Q3_K : BlockFormat<Q3_K, 256, 110, 16, 7> {
    static TURNOUT_INLINE void unpack(Rows block, auto emit) {
        const EightColumns third = block.eight_words(0);
        const FourColumns fields = block.words(92);  // the scales are words 1 to 3
        const Vec d = from_float16(block.words(94)[3] >> 16);
        for (int half = 0; half < 2; ++half) {
            const EightColumns bytes = block.eight_words(32 + 32 * half);
            TURNOUT_UNROLL
            for (int j = 0; j < 4; ++j) {
                const Bits scales = byte_field(fields[1 + j / 2], 4 * half, 15) |
                                    byte_field(fields[3], 4 * half + j / 2 * 2, 3) << 4;
                const Vec first = d * (byte_of(scales, j % 2 * 2) - 32);
                const Vec second = d * (byte_of(scales, j % 2 * 2 + 1) - 32);
                emit(code_block(TURNOUT_CODES(byte_field(bytes[w], 2 * j, 3) |
                                              byte_field(third[w] >> 4 * half, j - 2, 4)),
                                first, first * -4, second, second * -4));
            }
        }
    }
};

// The first 16 bytes of Q4_K and Q5_K: float16 d, float16 dmin, and 8 scales and 8 minima of 6 bits.
class KScales {
  public:
    TURNOUT_INLINE explicit KScales(const FourColumns& head)
        : d_(from_float16(head[0])),
          minus_dmin_(-from_float16(head[0] >> 16)),
          scales_{byte_field(head[1], 0, 63), byte_field(head[3], 0, 15) | byte_field(head[1], 2, 48)},
          minima_{byte_field(head[2], 0, 63), byte_field(head[3], 4, 15) | byte_field(head[2], 2, 48)} {}

    // Block j of the eight, whose codes are multiples of `step`.
    TURNOUT_INLINE CodeBlock block(int j, auto code_at, int step = 1) const {
        return code_block(code_at, d_ * (1.f / step) * byte_of(scales_[j / 4], j % 4),
                          minus_dmin_ * byte_of(minima_[j / 4], j % 4));
    }

  private:
    Vec d_, minus_dmin_;
    Bits scales_[2], minima_[2];
};

// KScales, then 4 times 32 bytes: 32 weights in the low nibbles, and the next 32 in the high ones.
struct Q4_K : BlockFormat<Q4_K, 256, 144, 32, 15> {
    static TURNOUT_INLINE void unpack(Rows block, auto emit) {
        const KScales scales(block.words(0));
        TURNOUT_UNROLL
        for (int j = 0; j < 8; j += 2) {
            const EightColumns bytes = block.eight_words(16 + 16 * j);
            emit(scales.block(j, TURNOUT_CODES(byte_field(bytes[w], 0, 15))));
            // Where whole bytes are multiplied at no cost, the high nibbles need not be shifted down.
            constexpr int kShift = kSumsBytesIn16Bits || kReadsCodesAsSigned ? 4 : 0;
            emit(scales.block(j + 1, TURNOUT_CODES(byte_field(bytes[w], kShift, 0xf0 >> kShift)),
                              16 >> kShift));
        }
    }
};

// KScales, 32 bytes of fifth bits, then nibbles as in Q4_K.
struct Q5_K : BlockFormat<Q5_K, 256, 176, 32, 31> {
    static TURNOUT_INLINE void unpack(Rows block, auto emit) {
        const KScales scales(block.words(0));
        const EightColumns fifth = block.eight_words(16);
        for (int j = 0; j < 8; j += 2) {
            const EightColumns bytes = block.eight_words(48 + 16 * j);
            emit(scales.block(
                j, TURNOUT_CODES(byte_field(bytes[w], 0, 15) | byte_field(fifth[w] >> j, -4, 16))));
            emit(scales.block(
                j + 1, TURNOUT_CODES(byte_field(bytes[w], 4, 15) | byte_field(fifth[w] >> j, -3, 16))));
        }
    }
};

// 128 bytes of nibbles, 64 bytes of high 2-bit fields, 16 signed scales, float16 d. Of each 128 weights,
// the first 64 are the low nibbles of 64 bytes, and the others the high ones.
struct Q6_K : BlockFormat<Q6_K, 256, 210, 16, 63> {
    static TURNOUT_INLINE void unpack(Rows block, auto emit) {
        const FourColumns scales = block.words(192);
        const Vec d = from_float16(block.words(194)[3] >> 16);
        TURNOUT_UNROLL
        for (int half = 0; half < 2; ++half) {
            const EightColumns low[2] = {block.eight_words(64 * half), block.eight_words(64 * half + 32)};
            const EightColumns high = block.eight_words(128 + 32 * half);
            TURNOUT_UNROLL
            for (int j = 0; j < 4; ++j) {
                const Bits four_scales = scales[2 * half + j / 2];
                const Vec first = d * signed_byte_of(four_scales, j % 2 * 2);
                const Vec second = d * signed_byte_of(four_scales, j % 2 * 2 + 1);
                emit(code_block(TURNOUT_CODES(byte_field(low[j % 2][w], j / 2 * 4, 15) |
                                              byte_field(high[w], 2 * j - 4, 48)),
                                first, first * -32, second, second * -32));
            }
        }
    }
};

// Turnout's int8: a row's signed bytes, then its float32 scale.
struct Int8 : BlockFormat<Int8, 32, 32, 32, 255> {
    static constexpr bool kHasRaggedRows = true, kHasScalePerRow = true;
    static constexpr Index row_bytes(Index columns) { return columns + 4; }

    static TURNOUT_INLINE Vec row_scales(Rows rows, Index width) {
        return (Vec)(width >= 12 ? rows.words(width - 12)[3]
                                 : PaddedRows(rows + width, 4).rows().words(0)[0]);
    }

    template <class Emit>
    static TURNOUT_INLINE void unpack_columns(Rows rows, Index width, Range columns, Emit emit) {
        const Vec scale = row_scales(rows, width);
        const auto unpack = [&](Rows block) TURNOUT_INLINE_LAMBDA {
            const EightColumns bytes = block.eight_words(0);
            emit(centred_block(TURNOUT_CODES(bytes[w] ^ each_byte(128)), scale, 128));
        };
        Index c = columns.begin;
        for (; c + kValues <= columns.end; c += kValues) unpack(rows + c);
        if (c < columns.end) unpack(PaddedRows(rows + c, columns.end - c).rows());
    }
};

// Turnout's int4: a row's blocks of four words, then a bfloat16 scale for each block. Nibble n of word w
// holds weight 4n + w, plus 8.
struct Int4 : BlockFormat<Int4, 32, 16, 32, 15> {
    static constexpr bool kHasRaggedRows = true, kScalesFollowCodes = true;
    static constexpr Index row_bytes(Index columns) { return ceil_div(columns, kValues) * (kBytes + 2); }

    template <class Emit>
    static TURNOUT_INLINE void unpack_columns(Rows rows, Index width, Range columns, Emit emit) {
        // With its 4 x 4 bytes transposed, word b holds weights 8b to 8b + 3 low, and the next four high.
        static constexpr ByteTable kTransposed = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
        const auto transposed = [](Bits row) TURNOUT_INLINE_LAMBDA {
            return pick_bytes(row, in_every_quad(kTransposed));
        };
        const Index row_blocks = ceil_div(width, kValues), end = ceil_div(columns.end, kValues);
        for (Index first = columns.begin / kValues; first < end; first += 8) {
            const Rows eight = rows + (row_blocks * kBytes + 2 * first);
            const FourColumns scales = first + 8 <= row_blocks
                                           ? eight.words(0)
                                           : PaddedRows(eight, 2 * (row_blocks - first)).rows().words(0);
            for (Index j = 0; j < std::min<Index>(8, end - first); ++j) {
                const FourColumns bytes =
                    load_columns(rows.data + (first + j) * kBytes, rows.stride, transposed);
                const Vec scale = (Vec)(scales[j / 2] >> int(j % 2 * 16) << 16);
                emit(centred_block(TURNOUT_CODES(byte_field(bytes[w / 2], w % 2 * 4, 15)), scale, 8));
            }
        }
    }
};

#undef TURNOUT_CODES

}  // namespace turnout
