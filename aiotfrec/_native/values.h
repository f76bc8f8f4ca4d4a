/* Reading the key and the values of one map entry. */
#ifndef TFR_VALUES_H
#define TFR_VALUES_H

#include "copy.h"
#include "example.h"
#include "varint.h"

#define TFR_TAG(field) ((uint8_t)((field) << 3 | 2)) /* length-delimited */
#define TFR_TAG_VARINT 0x08                          /* field 1, unpacked */
#define TFR_TAG_FIXED32 0x0d
#define TFR_INVALID SIZE_MAX
#define TFR_FEW_BYTES 12 /* Fewer are read a varint at a time. */

/* Take one length-delimited field with this tag off the front of `rest`. */
TFR_INLINE bool tfr_take(tfr_span *rest, uint8_t tag, tfr_span *field) {
    if (rest->size < 2 || rest->data[0] != tag) return false;
    size_t length = rest->data[1], used = 2;
    if (length >= 0x80) {
        length &= 0x7f;
        uint8_t byte;
        do {
            if (used == rest->size || used == 6) return false;
            byte = rest->data[used];
            if (used == 5 && byte > 7) return false; /* protobuf stops at 2 GiB */
            length |= (size_t)(byte & 0x7f) << (7 * (used++ - 1));
        } while (byte >= 0x80);
    }
    if (length > rest->size - used) return false;
    *field = (tfr_span){rest->data + used, length};
    rest->data += used + length;
    rest->size -= used + length;
    return true;
}

/* Take a field that is all of `message`. */
TFR_INLINE bool tfr_only(tfr_span message, uint8_t tag, tfr_span *field) {
    return tfr_take(&message, tag, field) && message.size == 0;
}

/* Keys are short, so words beat a call of memcmp. Two overlapping loads cover any tail. */
TFR_INLINE uint64_t tfr_tail_word(tfr_span key) {
    if (key.size >= 8) return tfr_load64(key.data + key.size - 8);
    if (key.size >= 4) return tfr_load32(key.data) | (uint64_t)tfr_load32(key.data + key.size - 4) << 32;
    if (key.size == 0) return 0;
    return key.data[0] | (uint64_t)key.data[key.size / 2] << 8 | (uint64_t)key.data[key.size - 1] << 16;
}

TFR_INLINE bool tfr_has_key(const tfr_slot *slot, tfr_span key, bool is_list) {
    if (slot->key.size != key.size || slot->is_list != is_list) return false;
    for (size_t i = 0; i + 8 < key.size; i += 8)
        if (tfr_load64(slot->key.data + i) != tfr_load64(key.data + i)) return false;
    return tfr_tail_word(slot->key) == tfr_tail_word(key);
}

/* Store the low bytes of an integer, if it fits the slot's type. */
TFR_INLINE bool tfr_store(const tfr_slot *slot, uint64_t value, uint8_t *out, size_t index) {
    if (TFR_LIKELY(slot->width == 8)) {
        memcpy(out + index * 8, &value, 8);
        return true;
    }
    if (slot->width == 4) memcpy(out + index * 4, &value, 4);
    else if (slot->width == 2) memcpy(out + index * 2, &value, 2);
    else out[index] = (uint8_t)value;
    return (int64_t)value >= slot->min && (int64_t)value <= slot->max;
}

TFR_INLINE void tfr_store_floats(const tfr_slot *slot, tfr_span packed, uint8_t *out) {
    if (TFR_LIKELY(slot->width == 4)) {
        tfr_copy_out(out, packed.data, packed.size);
        return;
    }
    for (size_t i = 0; i < packed.size; i += 4) {
        float narrow;
        memcpy(&narrow, packed.data + i, 4);
        double wide = narrow;
        memcpy(out + 2 * i, &wide, 8);
    }
}

static inline size_t tfr_read_packed(const tfr_slot *slot, tfr_span packed, const uint8_t *limit, uint8_t *out,
                              size_t count, size_t room) {
    const uint8_t *p = packed.data, *end = p + packed.size;
    uint64_t block[TFR_BLOCK_BYTES];
    uint8_t last[TFR_BLOCK_BYTES + 8];
    while (end - p >= TFR_FEW_BYTES) {
        size_t size = end - p < TFR_BLOCK_BYTES ? (size_t)(end - p) : TFR_BLOCK_BYTES, n = 0;
        const uint8_t *from = (size_t)(limit - p) >= sizeof last ? p : memcpy(memset(last, 0, sizeof last), p, size);
        bool in_place = slot->width == 8 && room - count >= TFR_BLOCK_BYTES;
        size_t used = tfr_varint_block(from, size, in_place ? out + count * 8 : (uint8_t *)block, &n);
        if (!used || n > room - count) return TFR_INVALID;
        if (slot->width != 8) {
            for (size_t i = 0; i < n; i++)
                if (!tfr_store(slot, block[i], out, count + i)) return TFR_INVALID;
        } else if (!in_place) {
            memcpy(out + count * 8, block, n * 8);
        }
        p += used, count += n;
    }
    while (p < end)
        if (count == room || !(p = tfr_varint(p, end, limit, block)) || !tfr_store(slot, *block, out, count++))
            return TFR_INVALID;
    return count;
}

/* Write the values of a Feature to `out`, which has room for `room`; or, if out is NULL,
 * only count them. Returns their number, or TFR_INVALID. Bytes may be loaded up to `limit`. */
static inline size_t tfr_read_values(const tfr_slot *slot, tfr_span feature, const uint8_t *limit, uint8_t *out,
                              size_t room) {
    tfr_span list, field;
    size_t count = 0;
    if (feature.size == 0) return 0;
    if (!tfr_only(feature, TFR_TAG(slot->kind), &list)) return TFR_INVALID;
    while (list.size) {
        const uint8_t *end = list.data + list.size, *next;
        uint64_t ignored;
        if (!tfr_take(&list, TFR_TAG(1), &field)) { /* An unpacked number reads as a pack of one. */
            if (slot->kind == TFR_FLOAT && list.data[0] == TFR_TAG_FIXED32 && list.size >= 5) next = list.data + 5;
            else if (slot->kind != TFR_INT64 || list.data[0] != TFR_TAG_VARINT) return TFR_INVALID;
            else if (!(next = tfr_varint(list.data + 1, end, limit, &ignored))) return TFR_INVALID;
            field = (tfr_span){list.data + 1, (size_t)(next - list.data - 1)};
            list = (tfr_span){next, (size_t)(end - next)};
        }
        if (slot->kind == TFR_BYTES) {
            if (count == room) return TFR_INVALID;
            if (out) memcpy(out + count * sizeof field, &field, sizeof field);
            count++;
        } else if (slot->kind == TFR_FLOAT) {
            if (field.size % 4 || field.size / 4 > room - count) return TFR_INVALID;
            if (out) tfr_store_floats(slot, field, out + count * slot->width);
            count += field.size / 4;
        } else if (!out) {
            count += tfr_count_varints(field);
        } else if ((count = tfr_read_packed(slot, field, limit, out, count, room)) == TFR_INVALID) {
            return TFR_INVALID;
        }
    }
    return count;
}

/* The commonest feature, one packed number, without the loops. False means "not that". */
TFR_INLINE bool tfr_read_scalar(const tfr_slot *slot, tfr_span feature, const uint8_t *limit, uint8_t *out) {
    size_t size = feature.size - 4;
    if (feature.size < 5 || size > 10) return false;
    uint32_t header = TFR_TAG(slot->kind) | (uint32_t)(size + 2) << 8 | TFR_TAG(1) << 16 | (uint32_t)size << 24;
    if (tfr_load32(feature.data) != header) return false;
    const uint8_t *p = feature.data + 4;
    if (slot->kind == TFR_FLOAT && size == 4) {
        tfr_store_floats(slot, (tfr_span){p, 4}, out);
        return true;
    }
    uint64_t value;
    return slot->kind == TFR_INT64 && tfr_varint(p, p + size, limit, &value) == p + size &&
           tfr_store(slot, value, out, 0);
}

#endif
