// Runs the software model of AMX: one product of tiles from standard input, with the mistake that is named.
#include <string_view>

#include "amx.hpp"

using namespace turnout::amx;

int main(int, char** arguments) {
    const std::string_view mistake = arguments[1];
    Config config = kConfig;
    if (mistake == "reserved") config.reserved[3] = 1;
    if (mistake == "too tall") config.rows[0] = 17;
    if (mistake == "ninth tile") config.rows[8] = config.row_bytes[8] = 4;
    if (mistake == "unused tile") config.rows[2] = config.row_bytes[2] = 0;
    if (mistake == "shapes") config.rows[2] = 8;
    configure(config);
    if (mistake == "released") release();

    char tiles[3][kTileRows * kTileRowBytes];
    if (std::fread(tiles, sizeof tiles, 1, stdin) != 1) return 1;
    load<0>(tiles[0], kTileRowBytes), load<1>(tiles[1], kTileRowBytes), load<2>(tiles[2], kTileRowBytes);
    mistake == "same tile" ? multiply_add<0, 1, 1>() : multiply_add<0, 1, 2>();
    store<0>(tiles[0], kTileRowBytes);
    std::fwrite(tiles[0], sizeof tiles[0], 1, stdout);
}
