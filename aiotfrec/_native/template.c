#include "template.h"

#include "values.h"

#define MOST_HEAD_BYTES 64

enum { INT64, FLOAT, OTHER }; /* The last is a narrower integer, or has a key whose middle the two looks leave out. */

tfr_column *(*tfr_take_numbers)(tfr_column *, tfr_span *, size_t, size_t *) = tfr_take_numbers_plain;

void tfr_make_template(const tfr_slot *slot, tfr_template *template) {
    bool is_float = slot->kind == TFR_FLOAT;
    if (slot->layout != TFR_DENSE || slot->count != 1 || slot->is_list || slot->key.size > MOST_HEAD_BYTES - 10 ||
        slot->kind == TFR_BYTES)
        return;
    uint8_t key = (uint8_t)slot->key.size;
    size_t head = template->head = key + 10u;
    for (uint8_t size = 1; size <= 8; size++) {
        uint8_t bytes[MOST_HEAD_BYTES + 8] = {TFR_TAG(1), (uint8_t)(key + size + 8), TFR_TAG(1), key}, mask[sizeof bytes] = {0};
        memcpy(bytes + 4, slot->key.data, key);
        memcpy(bytes + 4 + key, (uint8_t[]){TFR_TAG(2), (uint8_t)(size + 4), TFR_TAG(slot->kind), (uint8_t)(size + 2), TFR_TAG(1), size}, 6);
        memset(mask, 0xff, head);
        if (!is_float) memset(bytes + head, 0x80, size - 1u), memset(mask + head, 0x80, size);
        else if (size != 4) bytes[1] = 0; /* Then nothing matches, since the length is what chose this size. */
        tfr_looks *looks = &template->by_size[size - 1];
        memcpy(looks->front, bytes, 16), memcpy(looks->front_mask, mask, 16);
        memcpy(looks->back, bytes + head - 8, 16), memcpy(looks->back_mask, mask + head - 8, 16);
    }
    template->kind = head > 24 || slot->width != (is_float ? 4 : 8) ? OTHER : is_float ? FLOAT : INT64;
}

static const uint64_t digits[8] = {0x7f, 0x7f7f, 0x7f7f7f, 0x7f7f7f7f, 0x7f7f7f7f7f, 0x7f7f7f7f7f7f, 0x7f7f7f7f7f7f7f, 0x7f7f7f7f7f7f7f7f};

typedef bool matcher(const uint8_t *p, const uint64_t *bytes, const uint64_t *mask);

TFR_INLINE tfr_column *take_numbers(tfr_column *column, tfr_span *map, size_t row, size_t *found, matcher matches,
                                    uint64_t join_digits(uint64_t)) {
    const uint8_t *p = map->data, *end = p + map->size;
    size_t count = 0;
    for (tfr_column *next; (next = column->successor)->template; column = next, count++) {
        const tfr_template *expected = next->template;
        size_t head = expected->head;
        if ((size_t)(end - p) < head + 8) break;
        size_t length = p[1], more = length + 1 - head;
        if (more > 7) break;
        const tfr_looks *looks = &expected->by_size[more];
        const uint8_t *number = p + head;
        if (!matches(p, looks->front, looks->front_mask) || !matches(number - 8, looks->back, looks->back_mask) || next->seen > row)
            break;
        if (TFR_LIKELY(expected->kind == INT64)) {
            uint64_t value = join_digits(tfr_load64(number) & digits[more]);
            memcpy(next->values + 8 * row, &value, 8);
        } else if (TFR_LIKELY(expected->kind == FLOAT)) {
            memcpy(next->values + 4 * row, number, 4);
        } else {
            const tfr_slot *slot = next->slot;
            if (!tfr_has_key(slot, (tfr_span){p + 4, head - 10}, false)) break;
            if (slot->kind == TFR_FLOAT) tfr_store_floats(slot, (tfr_span){number, 4}, next->values + slot->width * row);
            else if (!tfr_store(slot, join_digits(tfr_load64(number) & digits[more]), next->values, row)) break;
        }
        next->seen = row + 1;
        p += length + 2;
    }
    *map = (tfr_span){p, (size_t)(end - p)}, *found += count;
    return column;
}

static inline bool matches_plain(const uint8_t *p, const uint64_t *bytes, const uint64_t *mask) {
    return !(((tfr_load64(p) ^ bytes[0]) & mask[0]) | ((tfr_load64(p + 8) ^ bytes[1]) & mask[1]));
}

static inline uint64_t join_digits_plain(uint64_t word) { return tfr_join_digits(word); }

tfr_column *tfr_take_numbers_plain(tfr_column *column, tfr_span *map, size_t row, size_t *found) {
    return take_numbers(column, map, row, found, matches_plain, join_digits_plain);
}

#if defined(__x86_64__)
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,bmi2")))

TARGET static inline bool matches_avx2(const uint8_t *p, const uint64_t *bytes, const uint64_t *mask) {
    return _mm_testz_si128(_mm_loadu_si128((const void *)p) ^ _mm_loadu_si128((const void *)bytes), _mm_loadu_si128((const void *)mask));
}

/* `pext` would do it in one step, but takes hundreds of cycles on Zen 1 and 2. */
TARGET static inline uint64_t join_digits_avx2(uint64_t word) {
    __m128i pairs = _mm_maddubs_epi16(_mm_set1_epi16(-0x7fff), _mm_cvtsi64_si128((int64_t)word));   /* by 1 and 2^7 */
    word = (uint64_t)_mm_cvtsi128_si64(_mm_madd_epi16(pairs, _mm_set1_epi32(0x40000001)));          /* by 1 and 2^14 */
    return (uint32_t)word + (word >> 32 << 28);
}

TARGET __attribute__((flatten)) static tfr_column *take_numbers_avx2(tfr_column *column, tfr_span *map, size_t row, size_t *found) {
    return take_numbers(column, map, row, found, matches_avx2, join_digits_avx2);
}

void tfr_template_init(void) {
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) tfr_take_numbers = take_numbers_avx2;
}

#else
void tfr_template_init(void) {}
#endif
