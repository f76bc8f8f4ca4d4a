/* What all kernels share. The kernels know nothing of Python, so they also build for
 * the fuzzer and for other processors. */
#ifndef TFR_COMMON_H
#define TFR_COMMON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the kernels need a little-endian processor; the portable back end serves the others"
#endif

#define TFR_INLINE static inline __attribute__((always_inline))
#define TFR_LIKELY(condition) __builtin_expect(!!(condition), 1)

/* Bytes that someone else owns. */
typedef struct {
    const uint8_t *data;
    size_t size;
} tfr_span;

/* Start loading base[offset] into the cache. The address need not be valid. */
TFR_INLINE void tfr_prefetch(const uint8_t *base, size_t offset) {
    __builtin_prefetch((const void *)((uintptr_t)base + offset), 0, 2);
}

TFR_INLINE uint32_t tfr_load32(const uint8_t *p) {
    uint32_t value;
    memcpy(&value, p, sizeof value);
    return value;
}

TFR_INLINE uint64_t tfr_load64(const uint8_t *p) {
    uint64_t value;
    memcpy(&value, p, sizeof value);
    return value;
}

#endif
