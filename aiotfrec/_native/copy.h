/* Copying into batches. */
#ifndef TFR_COPY_H
#define TFR_COPY_H

#include "common.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* Copy to memory that will have left the cache before anyone reads it. Stores that bypass the
 * cache save fetching the old content first. Call tfr_copies_done before another thread looks. */
TFR_INLINE void tfr_copy_out(uint8_t *to, const uint8_t *from, size_t size) {
#ifdef __SSE2__
    if (size >= 2048) {
        size_t i = -(uintptr_t)to & 63;
        memcpy(to, from, i);
        for (; size - i >= 64; i += 64) {
            tfr_prefetch(from, i + 4096);
            for (size_t j = i; j < i + 64; j += 16)
                _mm_stream_si128((__m128i *)(void *)(to + j), _mm_loadu_si128((const __m128i *)(const void *)(from + j)));
        }
        to += i, from += i, size -= i;
    }
#endif
    memcpy(to, from, size);
}

TFR_INLINE void tfr_copies_done(void) {
#ifdef __SSE2__
    _mm_sfence();
#endif
}

#endif
