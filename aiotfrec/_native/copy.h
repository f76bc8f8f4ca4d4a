/* Writing to batches, which will have left the cache before anyone reads them. Stores that bypass
 * the cache save fetching the old content first. Call tfr_copies_done before another thread looks. */
#ifndef TFR_COPY_H
#define TFR_COPY_H

#include "common.h"

#ifdef __SSE2__
#include <emmintrin.h>

/* Such stores must fill whole cache lines, and not mix with ordinary ones. So they suit a long run,
 * or a shorter one whose last line the next run will complete. */
TFR_INLINE bool tfr_can_bypass(const uint8_t *to, size_t size) {
    return size >= 2048 || (size >= 256 && ((uintptr_t)to | size) % 16 == 0);
}
#endif

TFR_INLINE void tfr_copy_out(uint8_t *to, const uint8_t *from, size_t size) {
#ifdef __SSE2__
    if (tfr_can_bypass(to, size)) {
        size_t i = -(uintptr_t)to % 16;
        if (i) memcpy(to, from, i);
        for (; size - i >= 64; i += 64) {
            tfr_prefetch(from, i + 4096);
            for (size_t j = i; j < i + 64; j += 16)
                _mm_stream_si128((__m128i *)(void *)(to + j), _mm_loadu_si128((const __m128i *)(const void *)(from + j)));
        }
        for (; size - i >= 16; i += 16)
            _mm_stream_si128((__m128i *)(void *)(to + i), _mm_loadu_si128((const __m128i *)(const void *)(from + i)));
        if (i == size) return;
        to += i, from += i, size -= i;
    }
#endif
    memcpy(to, from, size);
}

TFR_INLINE void tfr_zero_out(uint8_t *to, size_t size) {
#ifdef __SSE2__
    if (tfr_can_bypass(to, size)) {
        size_t i = -(uintptr_t)to % 16;
        memset(to, 0, i);
        for (; size - i >= 16; i += 16) _mm_stream_si128((__m128i *)(void *)(to + i), _mm_setzero_si128());
        to += i, size -= i;
    }
#endif
    memset(to, 0, size);
}

TFR_INLINE void tfr_copies_done(void) {
#ifdef __SSE2__
    _mm_sfence();
#endif
}

#endif
