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

/* The value of the varint in the low `size` (1 to 8) bytes of `word`. */
TFR_INLINE uint64_t tfr_squeeze(uint64_t word, size_t size) {
    word &= ~TFR_HIGH_BITS >> (64 - 8 * size);
    word = (word & 0x007f007f007f007full) | ((word & 0x7f007f007f007f00ull) >> 1);
    word = (word & 0x00003fff00003fffull) | ((word & 0x3fff00003fff0000ull) >> 2);
    return (word & 0x000000000fffffffull) | ((word & 0x0fffffff00000000ull) >> 4);
}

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

/* Turn `n` words, each of which starts with a varint of up to 4 bytes, into 64-bit values.
 * It has no branch, and may write up to 7 values too many, so that it becomes vector code. */
TFR_INLINE void tfr_squeeze_short(const uint32_t *restrict words, size_t n, uint8_t *restrict out) {
    for (size_t group = 0; group < n; group += 8) {
#pragma GCC unroll 1
        for (size_t i = 0; i < 8; i++) {
            uint32_t word = words[group + i], stops = ~word & 0x80808080u;
            word &= (stops ^ (stops - 1)) & 0x7f7f7f7fu;
            word = (word & 0x007f007fu) | (word & 0x7f007f00u) >> 1;
            uint64_t value = (word & 0x3fffu) | (word & 0x3fff0000u) >> 2;
            memcpy(out + 8 * (group + i), &value, 8);
        }
    }
}

/* Read the varints that end within the block at p, adding their number to *count. The caller
 * has a block and 8 more bytes to load, and room at `out` for a block of 64-bit values. Finding
 * all ends first frees each value from waiting for the one before. NULL if one is too long. */
TFR_INLINE const uint8_t *tfr_varint_block(const uint8_t *p, uint8_t *out, size_t *count) {
    uint64_t stops = tfr_stops(p), more = ~stops, value;
    size_t start = 0, n = 0;
    if (!(more & more >> 1 & more >> 2 & more >> 3)) {
        uint32_t words[TFR_BLOCK_BYTES + 8];
        for (; stops; stops &= stops - 1) {
            words[n++] = tfr_load32(p + start);
            start = (size_t)__builtin_ctzll(stops) + 1;
        }
        memset(words + n, 0, 8 * sizeof *words);
        tfr_squeeze_short(words, n, out);
    }
    for (; stops; stops &= stops - 1) {
        size_t next = (size_t)__builtin_ctzll(stops) + 1;
        if (TFR_LIKELY(next - start <= 8)) value = tfr_squeeze(tfr_load64(p + start), next - start);
        else if (!tfr_varint(p + start, p + next, p + next, &value)) return NULL;
        memcpy(out + 8 * n++, &value, 8);
        start = next;
    }
    *count += n;
    return n ? p + start : NULL;
}

/* How many varints end in the span. */
TFR_INLINE size_t tfr_count_varints(tfr_span span) {
    size_t count = 0, i = 0;
    for (; span.size - i >= 8; i += 8)
        count += ((~tfr_load64(span.data + i) & TFR_HIGH_BITS) >> 7) * 0x0101010101010101ull >> 56;
    for (; i < span.size; i++) count += span.data[i] < 0x80;
    return count;
}

#endif
