/* Holds this processor's checksum, varint and template code against plain definitions, and prints the name
 * of the checksum routine. It needs no Python, so it can be cross-compiled and run under qemu. */
#include <assert.h>
#include <stdio.h>

#include "crc32c.h"
#include "template.h"
#include "varint.h"

static uint64_t next_random(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return state ^ state >> 29;
}

static uint32_t bit_by_bit(uint32_t crc, const uint8_t *data, size_t size) {
    crc = ~crc;
    for (size_t bit = 0; bit < 8 * size; bit++)
        crc = (crc >> 1) ^ ((crc ^ data[bit / 8] >> bit % 8) & 1 ? 0x82f63b78u : 0);
    return ~crc;
}

static void check_checksums(void) {
    static uint8_t data[40000];
    for (size_t i = 0; i < sizeof data; i++) data[i] = (uint8_t)next_random();
    assert(tfr_crc32c(0, (const uint8_t *)"123456789", 9) == 0xe3069283u);
    for (size_t size = 0; size < sizeof data - 8; size += size < 400 ? 1 : 257) {
        uint32_t start = (uint32_t)next_random(), expected = bit_by_bit(start, data + size % 8, size);
        assert(tfr_crc32c(start, data + size % 8, size) == expected);
        assert(tfr_crc32c_table(start, data + size % 8, size) == expected);
    }
}

static void check_varints(int most_bits, size_t block_bytes) {
    uint8_t data[TFR_BLOCK_BYTES + 20];
    uint64_t expected[sizeof data], found[TFR_BLOCK_BYTES], starts = 0;
    size_t size = 0, whole = 0, used = 0, count = 0;
    while (size < TFR_BLOCK_BYTES + 8) {
        uint64_t value = next_random() >> (63 - next_random() % (uint64_t)most_bits);
        size_t start = size;
        expected[whole] = value;
        for (; value >= 0x80; value >>= 7) data[size++] = (uint8_t)(value | 0x80);
        data[size++] = (uint8_t)value;
        if (size <= block_bytes) whole++, used = size, starts |= 1ull << start;
    }
    assert(tfr_varint_block(data, block_bytes, (uint8_t *)found, &count) == used && count == whole);
    assert(tfr_count_varints((tfr_span){data, block_bytes}) == whole);
    assert(memcmp(found, expected, 8 * count) == 0);
    if (most_bits > 28) return;
    memset(found, 0, sizeof found);
    assert(tfr_short_varints_plain(data, starts, (uint8_t *)found) == whole);
    assert(memcmp(found, expected, 8 * whole) == 0);
}

static void check_a_long_count(void) {
    static uint8_t data[10000];
    memset(data, 0x80, sizeof data);
    data[5000] = data[9999] = 1;
    assert(tfr_count_varints((tfr_span){data, sizeof data}) == 2);
}

/* An entry is taken, with its number, unless one bit before the number differs. */
static void check_template(size_t key_size, size_t digits) {
    uint8_t entry[100] = {0x0a, (uint8_t)(key_size + digits + 8), 0x0a, (uint8_t)key_size}, key[54];
    size_t head = key_size + 10;
    for (size_t i = 0; i < key_size; i++) key[i] = entry[4 + i] = (uint8_t)next_random();
    memcpy(entry + 4 + key_size, (uint8_t[]){0x12, (uint8_t)(digits + 4), 0x1a, (uint8_t)(digits + 2), 0x0a, (uint8_t)digits}, 6);
    uint64_t expected = next_random() >> (64 - 7 * digits);
    for (size_t i = 0; i < digits; i++) entry[head + i] = (uint8_t)((expected >> 7 * i & 0x7f) | (i + 1 < digits ? 0x80 : 0));
    tfr_slot slot = {.key = {key, key_size}, .kind = TFR_INT64, .count = 1, .width = 8, .min = INT64_MIN, .max = INT64_MAX};
    tfr_template template = {0};
    tfr_make_template(&slot, &template);
    for (size_t at = 0; at <= head; at++) {
        uint8_t bit = at < head ? (uint8_t)(1 << next_random() % 8) : 0;
        entry[at] ^= bit;
        for (int plain = 0; plain < 2; plain++) {
            uint64_t value = 0;
            size_t found = 0;
            tfr_span map = {entry, sizeof entry};
            tfr_column column = {.slot = &slot, .template = &template, .successor = &column, .values = (uint8_t *)&value};
            (plain ? tfr_take_numbers_plain : tfr_take_numbers)(&column, &map, 0, &found);
            assert(bit ? !found && map.data == entry : found == 1 && value == expected && map.data == entry + head + digits);
        }
        entry[at] ^= bit;
    }
}

int main(void) {
    tfr_crc32c_init();
    tfr_varint_init();
    tfr_template_init();
    check_checksums();
    for (size_t round = 0; round < 64 * 64 * 8; round++) check_varints(1 + round % 64, 1 + round / 64 % 64);
    check_a_long_count();
    for (size_t round = 0; round < 55 * 8; round++) check_template(round / 8, 1 + round % 8);
    puts(tfr_crc32c_name);
    return 0;
}
