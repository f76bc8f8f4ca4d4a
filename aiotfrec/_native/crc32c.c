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
    for (; size >= 8; data += 8, size -= 8) crc = _mm_crc32_u64(crc, tfr_load64(data));
    while (size--) crc = _mm_crc32_u8((uint32_t)crc, *data++);
    return ~(uint32_t)crc;
}

static void pick_hardware(void) {
    if (!__builtin_cpu_supports("sse4.2") || !__builtin_cpu_supports("pclmul")) return;
    advance[1] = 1; /* x^31 */
    for (int n = 2; n <= 2 * MAX_LANE_WORDS; n++) advance[n] = times_x(advance[n - 1], 64);
    tfr_crc32c = crc32c_sse42;
    tfr_crc32c_name = "sse4.2";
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
