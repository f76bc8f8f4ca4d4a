/* Runs of short varints, such as token ids, with vector instructions where the processor has them. */
#include "varint.h"

size_t (*tfr_short_varints)(const uint8_t *, uint64_t, uint8_t *) = tfr_short_varints_plain;

size_t tfr_short_varints_plain(const uint8_t *restrict p, uint64_t starts, uint8_t *restrict out) {
    uint32_t words[TFR_BLOCK_BYTES + 8];
    size_t n = 0;
    for (; starts; starts &= starts - 1) words[n++] = tfr_load32(p + __builtin_ctzll(starts));
    memset(words + n, 0, 8 * sizeof *words);
    /* This has no branch, and may write up to 7 values too many, so that it becomes vector code. */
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
    return n;
}

#if defined(__x86_64__)
#include <immintrin.h>

/* For each set of starts among 8 bytes, the shuffle that gives each start a word: the 4 bytes from there on. */
static _Alignas(32) uint8_t shuffles[256][32];

#define TARGET __attribute__((target("avx2,popcnt,bmi2")))

TARGET static inline size_t short_varints_avx2(const uint8_t *p, uint64_t starts, uint8_t *out) {
    const __m256i high_bits = _mm256_set1_epi8(-0x80), zero = _mm256_setzero_si256();
    size_t n = 0;
    for (size_t line = 0; line < 5; line++) __builtin_prefetch((const void *)((uintptr_t)out + 2048 + 64 * line), 1);
#pragma GCC unroll 8
    for (int i = 0; i < TFR_BLOCK_BYTES; i += 8, starts >>= 8) {
        __m256i words = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)(p + i)));
        words = _mm256_shuffle_epi8(words, _mm256_load_si256((const void *)shuffles[(uint8_t)starts]));
        /* Less 1, the first stop's bit turns into the bits below it, and the later stops stay. */
        __m256i stops = _mm256_andnot_si256(words, high_bits);
        __m256i own = _mm256_andnot_si256(high_bits, _mm256_add_epi32(stops, _mm256_set1_epi32(-1)));
        words = _mm256_maddubs_epi16(_mm256_set1_epi16(-0x7fff), _mm256_and_si256(words, own)); /* by 1 and 2^7 */
        words = _mm256_madd_epi16(words, _mm256_set1_epi32(0x40000001));                        /* by 1 and 2^14 */
        _mm256_storeu_si256((void *)(out + 8 * n), _mm256_unpacklo_epi32(words, zero));
        _mm256_storeu_si256((void *)(out + 8 * n + 32), _mm256_unpackhi_epi32(words, zero));
        n += (size_t)__builtin_popcount((uint8_t)starts);
    }
    return n;
}

void tfr_varint_init(void) {
    static const int word_of[8] = {0, 1, 4, 5, 2, 3, 6, 7}; /* Unpacking goes by halves of the vector. */
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("popcnt") || !__builtin_cpu_supports("bmi2")) return;
    for (unsigned starts = 0; starts < 256; starts++)
        for (unsigned rest = starts, n = 0; rest; rest &= rest - 1, n++)
            for (int byte = 0; byte < 4; byte++)
                shuffles[starts][4 * word_of[n] + byte] = (uint8_t)(__builtin_ctz(rest) + byte);
    tfr_short_varints = short_varints_avx2;
}

#else
void tfr_varint_init(void) {}
#endif
