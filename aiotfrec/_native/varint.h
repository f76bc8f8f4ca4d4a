/* Protobuf varints. `end` bounds the data; `limit` (at least `end`) bounds what may be
 * loaded, which lets most values be read as one word. */
#ifndef TFR_VARINT_H
#define TFR_VARINT_H

#include "common.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define TFR_HIGH_BITS 0x8080808080808080ull
#define TFR_BLOCK_BYTES 64

/* The value of 8 digits of 7 bits, one in each byte. */
TFR_INLINE uint64_t tfr_join_digits(uint64_t word) {
    word -= (word & 0x7f007f007f007f00ull) >> 1;
    word -= 3 * ((word & 0x3fff00003fff0000ull) >> 2);
    return (uint32_t)word + (word >> 32 << 28);
}

/* The value of the varint in the low `size` (1 to 8) bytes of `word`. */
TFR_INLINE uint64_t tfr_squeeze(uint64_t word, size_t size) { return tfr_join_digits(word & ~TFR_HIGH_BITS >> (64 - 8 * size)); }

/* Read one varint. Returns the position after it, or NULL if it is cut short or too long. */
TFR_INLINE const uint8_t *tfr_varint(const uint8_t *p, const uint8_t *end, const uint8_t *limit,
                                     uint64_t *value) {
    if (TFR_LIKELY(limit - p >= 8)) {
        uint64_t word = tfr_load64(p), stops = ~word & TFR_HIGH_BITS;
        if (TFR_LIKELY(stops)) {
            size_t size = (size_t)__builtin_ctzll(stops) / 8 + 1;
            *value = tfr_squeeze(word, size);
            return size <= (size_t)(end - p) ? p + size : NULL;
        }
    }
    *value = 0;
    for (int shift = 0; shift < 70 && p < end; shift += 7) {
        *value |= (uint64_t)(*p & 0x7f) << shift;
        if (*p++ < 0x80) return p;
    }
    return NULL;
}

/* Bit i is set if p[i] ends a varint, for one block. */
TFR_INLINE uint64_t tfr_stops(const uint8_t *p) {
    uint64_t more = 0;
#ifdef __SSE2__
    for (int i = 0; i < TFR_BLOCK_BYTES; i += 16)
        more |= (uint64_t)_mm_movemask_epi8(_mm_loadu_si128((const __m128i *)(const void *)(p + i))) << i;
#else
    for (int i = 0; i < TFR_BLOCK_BYTES; i += 8)
        more |= ((tfr_load64(p + i) & TFR_HIGH_BITS) * 0x0002040810204081ull >> 56) << i;
#endif
    return ~more;
}

/* Build the tables and pick the fastest routine that this processor has. Call it once, like tfr_crc32c_init. */
void tfr_varint_init(void);

/* Read a varint of up to 4 bytes at each p[i] for which bit i of `starts` is set, and return their number.
 * The caller has a block and 8 more bytes to load, and room at `out` for a block of 64-bit values. */
extern size_t (*tfr_short_varints)(const uint8_t *p, uint64_t starts, uint8_t *out);

/* The fallback, exported so that tests can hold the other against it. */
size_t tfr_short_varints_plain(const uint8_t *p, uint64_t starts, uint8_t *out);

/* Read the varints that end within p[0:size], which is at most a block, and add their number to *count.
 * The caller provides as for tfr_short_varints. Finding all ends first frees each value from waiting for
 * the one before. Returns the bytes used, or 0 if a varint is too long or none ends here. */
TFR_INLINE size_t tfr_varint_block(const uint8_t *p, size_t size, uint8_t *out, size_t *count) {
    uint64_t inside = ~0ull >> (TFR_BLOCK_BYTES - size), stops = tfr_stops(p) & inside, more = ~stops & inside;
    if (!stops) return 0;
    size_t used = 64 - (size_t)__builtin_clzll(stops);
    if (!(more & more >> 1 & more >> 2 & more >> 3)) {
        *count += tfr_short_varints(p, (stops << 1 | 1) & ~0ull >> (64 - used), out);
        return used;
    }
    for (size_t start = 0, next; stops; stops &= stops - 1, start = next, out += 8, ++*count) {
        uint64_t value;
        next = (size_t)__builtin_ctzll(stops) + 1;
        if (TFR_LIKELY(next - start <= 8)) value = tfr_squeeze(tfr_load64(p + start), next - start);
        else if (!tfr_varint(p + start, p + next, p + next, &value)) return 0;
        memcpy(out, &value, 8);
    }
    return used;
}

/* How many varints end in the span. */
TFR_INLINE size_t tfr_count_varints(tfr_span span) {
    typedef uint8_t lanes __attribute__((vector_size(16)));
    size_t more = 0, i = 0;
    while (span.size - i >= sizeof(lanes)) {
        lanes sums = {0}, bytes;
        for (int round = 0; round < 255 && span.size - i >= sizeof bytes; round++, i += sizeof bytes) {
            memcpy(&bytes, span.data + i, sizeof bytes);
            sums += bytes >> 7;
        }
        for (size_t lane = 0; lane < sizeof sums; lane++) more += sums[lane];
    }
    for (; i < span.size; i++) more += span.data[i] >> 7;
    return span.size - more;
}

#endif
