// A software model of the instructions in amx.hpp, which lets any processor with AVX2 test the AMX GEMMs.
// It follows their description in Intel's manual, and aborts wherever the processor would fault.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace turnout::amx {

constexpr int kTiles = 8;

struct Registers {
    Config config{};  // palette 0 means not configured
    alignas(64) std::byte tiles[kTiles][kTileRows][kTileRowBytes];

    static Registers& of_this_thread() {
        thread_local Registers registers;
        return registers;
    }
};

inline void require(bool condition, const char* rule) {
    if (condition) return;
    std::fprintf(stderr, "AMX would fault: %s\n", rule);
    std::abort();
}

inline void release() { Registers::of_this_thread() = {}; }

inline void configure(const Config& config) {
    require(config.palette <= 1, "there are only palettes 0 and 1");
    release();
    if (config.palette == 0) return;
    for (std::uint8_t byte : config.reserved) require(byte == 0, "reserved bytes must be zero");
    for (int tile = 0; tile < 16; ++tile) {
        const int rows = config.rows[tile], bytes = config.row_bytes[tile];
        require(tile < kTiles || (rows == 0 && bytes == 0), "there are only eight tiles");
        require(rows <= kTileRows && bytes <= kTileRowBytes, "a tile has at most 16 rows of 64 bytes");
        require((rows == 0) == (bytes == 0), "a tile has both rows and columns, or neither");
    }
    Registers::of_this_thread().config = config;
}

struct Tile {
    std::byte (&data)[kTileRows][kTileRowBytes];
    int rows, bytes;
};

inline Tile configured_tile(int tile) {
    Registers& registers = Registers::of_this_thread();
    require(registers.config.palette == 1, "the tiles are not configured");
    require(tile < kTiles && registers.config.rows[tile] > 0, "the tile is not configured");
    return {registers.tiles[tile], registers.config.rows[tile], registers.config.row_bytes[tile]};
}

template <int T>
void zero() {
    std::memset(configured_tile(T).data, 0, sizeof(Tile::data));
}

template <int T>
void load(const void* from, Index stride) {
    const Tile tile = configured_tile(T);
    require(tile.bytes % 4 == 0, "a tile's rows are whole words");
    zero<T>();
    for (int r = 0; r < tile.rows; ++r)
        std::memcpy(tile.data[r], static_cast<const std::byte*>(from) + r * stride, tile.bytes);
}

template <int T>
void load_streaming(const void* from, Index stride) {
    load<T>(from, stride);
}

template <int T>
void store(void* to, Index stride) {
    const Tile tile = configured_tile(T);
    require(tile.bytes % 4 == 0, "a tile's rows are whole words");
    for (int r = 0; r < tile.rows; ++r)
        std::memcpy(static_cast<std::byte*>(to) + r * stride, tile.data[r], tile.bytes);
}

// The even and the odd products have a sum each, which are added to each other and then to `sums`.
TURNOUT_NOINLINE inline void multiply_tiles(Tile sums, Tile a, Tile b) {
    constexpr int kVectors = kTileRowBytes / sizeof(Vec);
    const auto even = [](Bits pairs) { return (Vec)(pairs << 16); };
    const auto odd = [](Bits pairs) { return (Vec)(pairs & 0xffff0000); };
    for (int m = 0; m < sums.rows; ++m) {
        Vec evens[kVectors] = {}, odds[kVectors] = {};
        for (int k = 0; k < b.rows; ++k) {
            const Bits left = read<std::uint32_t>(a.data[m] + 4 * k) + Bits{};
            for (int v = 0; v < kVectors; ++v) {
                const Bits right = read<Bits>(b.data[k] + v * sizeof(Vec));
                evens[v] = fma(even(left), even(right), evens[v]);
                odds[v] = fma(odd(left), odd(right), odds[v]);
            }
        }
        for (int v = 0; v < kVectors; ++v) {
            std::byte* to = sums.data[m] + v * sizeof(Vec);
            write(to, read<Vec>(to) + (evens[v] + odds[v]));
        }
        std::memset(sums.data[m] + sums.bytes, 0, kTileRowBytes - sums.bytes);
    }
}

template <int Sums, int A, int B>
void multiply_add() {
    require(Sums != A && Sums != B && A != B, "the three tiles must differ");
    const Tile sums = configured_tile(Sums), a = configured_tile(A), b = configured_tile(B);
    require(sums.bytes % 4 == 0 && a.bytes % 4 == 0, "a tile's rows are whole words");
    require(sums.rows == a.rows && sums.bytes == b.bytes && a.bytes / 4 == b.rows,
            "the tiles' shapes must agree");
    // Whatever the thread has set, it rounds to nearest even, and takes subnormal inputs and results as zero.
    constexpr unsigned kAllMasked = 0x1f80, kSubnormalsAreZero = 0x8040;
    const unsigned before = _mm_getcsr();
    _mm_setcsr(kAllMasked | kSubnormalsAreZero);
    multiply_tiles(sums, a, b);
    _mm_setcsr(before);
}

}  // namespace turnout::amx
