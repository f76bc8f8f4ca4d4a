/* CRC-32C, in hardware where the processor has it. */
#include "crc32c.h"

#define POLYNOMIAL 0x82f63b78u /* bit-reversed: bit 31 is x^0 */

static uint32_t table[8][256];

uint32_t (*tfr_crc32c)(uint32_t, const uint8_t *, size_t) = tfr_crc32c_table;
const char *tfr_crc32c_name = "table";

static uint32_t times_x(uint32_t value, int power) {
    while (power--) value = (value >> 1) ^ (value & 1 ? POLYNOMIAL : 0);
    return value;
}

uint32_t tfr_crc32c_table(uint32_t crc, const uint8_t *data, size_t size) {
    crc = ~crc;
    for (; size >= 8; data += 8, size -= 8) {
        uint64_t word = tfr_load64(data) ^ crc;
        crc = 0;
        for (int i = 0; i < 8; i++) crc ^= table[7 - i][(word >> (8 * i)) & 0xff];
    }
    while (size--) crc = (crc >> 8) ^ table[0][(crc ^ *data++) & 0xff];
    return ~crc;
}

#if defined(__x86_64__)
#include <immintrin.h>

#define TARGET __attribute__((target("sse4.2,pclmul")))
#define MAX_LANE_WORDS 512

/* advance[n] is x^(64n - 33). A carry-less product with it, fed to the CRC instruction
 * (which supplies the other x^33), moves a checksum past n words. */
static uint32_t advance[2 * MAX_LANE_WORDS + 1];

TARGET static inline uint64_t multiply(uint64_t crc, uint32_t factor) {
    return (uint64_t)_mm_cvtsi128_si64(
        _mm_clmulepi64_si128(_mm_cvtsi64_si128((int64_t)crc), _mm_cvtsi32_si128((int)factor), 0));
}

TARGET static inline uint32_t finish(uint64_t crc, const uint8_t *data, size_t size) {
    for (; size >= 8; data += 8, size -= 8) crc = _mm_crc32_u64(crc, tfr_load64(data));
    if (size >= 4) crc = _mm_crc32_u32((uint32_t)crc, tfr_load32(data)), data += 4, size -= 4;
    while (size--) crc = _mm_crc32_u8((uint32_t)crc, *data++);
    return ~(uint32_t)crc;
}

TARGET static uint32_t crc32c_sse42(uint32_t start, const uint8_t *data, size_t size) {
    uint64_t crc = ~start;
    /* The instruction takes three cycles but can start every cycle, so run three lanes. */
    while (size >= 96) {
        size_t words = size / 24 < MAX_LANE_WORDS ? size / 24 : MAX_LANE_WORDS, lane = words * 8;
        uint64_t second = 0, third = 0;
        for (size_t i = 0; i < lane; i += 8) {
            /* The processor's own prefetching stops at each page, and at each short record. */
            tfr_prefetch(data, 8192 + 3 * i);
            crc = _mm_crc32_u64(crc, tfr_load64(data + i));
            second = _mm_crc32_u64(second, tfr_load64(data + lane + i));
            third = _mm_crc32_u64(third, tfr_load64(data + 2 * lane + i));
        }
        crc = third ^ _mm_crc32_u64(0, multiply(crc, advance[2 * words]) ^ multiply(second, advance[words]));
        data += 3 * lane;
        size -= 3 * lane;
    }
    return finish(crc, data, size);
}

/* Move 16 bytes past so many words, and add them to the 16 that are there. */
TARGET static inline __m128i fold(__m128i bytes, int words, __m128i there) {
    __m128i factors = _mm_set_epi64x(advance[words], advance[words + 1]);
    return _mm_clmulepi64_si128(bytes, factors, 0) ^ _mm_clmulepi64_si128(bytes, factors, 0x11) ^ there;
}

TARGET static inline __m128i load(const uint8_t *data) { return _mm_loadu_si128((const void *)data); }

/* For processors whose CRC instruction cannot start every cycle. */
TARGET static uint32_t crc32c_pclmul(uint32_t start, const uint8_t *data, size_t size) {
    if (size < 128) return finish(~start, data, size);
    __m128i a = load(data) ^ _mm_cvtsi32_si128((int)~start), b = load(data + 16), c = load(data + 32), d = load(data + 48);
    for (data += 64, size -= 64; size >= 64; data += 64, size -= 64) {
        tfr_prefetch(data, 4096);
        a = fold(a, 8, load(data)), b = fold(b, 8, load(data + 16));
        c = fold(c, 8, load(data + 32)), d = fold(d, 8, load(data + 48));
    }
    a = fold(fold(a, 4, c), 2, fold(b, 4, d));
    return finish(_mm_crc32_u64(_mm_crc32_u64(0, (uint64_t)a[0]), (uint64_t)a[1]), data, size);
}

static void pick_hardware(void) {
    if (!__builtin_cpu_supports("sse4.2") || !__builtin_cpu_supports("pclmul")) return;
    advance[1] = 1; /* x^31 */
    for (int n = 2; n <= 2 * MAX_LANE_WORDS; n++) advance[n] = times_x(advance[n - 1], 64);
    bool folds = __builtin_cpu_is("amdfam17h"); /* Zen 1 and 2 */
    tfr_crc32c = folds ? crc32c_pclmul : crc32c_sse42;
    tfr_crc32c_name = folds ? "pclmul" : "sse4.2";
}

#elif defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__))
#ifdef __linux__
#include <sys/auxv.h>
#define HAS_CRC (getauxval(AT_HWCAP) & (1ul << 7)) /* HWCAP_CRC32 */
#else
#define HAS_CRC true /* every Apple processor has it */
#endif

#ifdef __clang__
#define TARGET __attribute__((target("crc")))
#define CRC_WORD __builtin_arm_crc32cd
#define CRC_BYTE __builtin_arm_crc32cb
#else
#define TARGET __attribute__((target("+crc")))
#define CRC_WORD __builtin_aarch64_crc32cx
#define CRC_BYTE __builtin_aarch64_crc32cb
#endif

TARGET static uint32_t crc32c_armv8(uint32_t crc, const uint8_t *data, size_t size) {
    crc = ~crc;
    for (; size >= 8; data += 8, size -= 8) crc = CRC_WORD(crc, tfr_load64(data));
    while (size--) crc = CRC_BYTE(crc, *data++);
    return ~crc;
}

static void pick_hardware(void) {
    if (!(HAS_CRC)) return;
    tfr_crc32c = crc32c_armv8;
    tfr_crc32c_name = "armv8";
}

#else
static void pick_hardware(void) {}
#endif

void tfr_crc32c_init(void) {
    for (uint32_t byte = 0; byte < 256; byte++)
        for (int i = 0; i < 8; i++) table[i][byte] = times_x(byte, 8 * (i + 1));
    pick_hardware();
}
