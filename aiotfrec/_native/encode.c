#include "encode.h"

#include "crc32c.h"
#include "framing.h"

TFR_INLINE size_t varint_size(uint64_t value) { return (size_t)(70 - __builtin_clzll(value | 1)) / 7; }

/* The size of a length-delimited field with this much content. */
TFR_INLINE size_t field_size(size_t content) { return 1 + varint_size(content) + content; }

TFR_INLINE uint8_t *put_varint(uint8_t *out, uint64_t value) {
    for (; value >= 0x80; value >>= 7) *out++ = (uint8_t)(value | 0x80);
    *out++ = (uint8_t)value;
    return out;
}

TFR_INLINE uint8_t *open_field(uint8_t *out, unsigned number, size_t content) {
    *out++ = (uint8_t)(number << 3 | 2);
    return put_varint(out, content);
}

TFR_INLINE uint8_t *put_field(uint8_t *out, const uint8_t *data, size_t size) {
    out = open_field(out, 1, size);
    if (size) memcpy(out, data, size);
    return out + size;
}

/* The content sizes of one feature's messages, from the inside out. */
typedef struct {
    size_t packed, list, feature, entry;
} cell_sizes;

TFR_INLINE cell_sizes measure_cell(const tfr_table_column *column, size_t row) {
    int64_t start = column->row_splits[row], stop = column->row_splits[row + 1];
    cell_sizes sizes = {0};
    if (column->kind == TFR_FLOAT) sizes.packed = 4 * (size_t)(stop - start);
    else if (column->kind == TFR_INT64)
        for (int64_t i = start; i < stop; i++) sizes.packed += varint_size(tfr_load64(column->values + 8 * i));
    else
        for (int64_t i = start; i < stop; i++)
            sizes.list += field_size((size_t)(column->value_splits[i + 1] - column->value_splits[i]));
    if (sizes.packed) sizes.list = field_size(sizes.packed);
    sizes.feature = field_size(sizes.list);
    sizes.entry = field_size(column->key.size) + field_size(sizes.feature);
    return sizes;
}

TFR_INLINE uint8_t *put_cell(const tfr_table_column *column, size_t row, uint8_t *out) {
    int64_t start = column->row_splits[row], stop = column->row_splits[row + 1];
    cell_sizes sizes = measure_cell(column, row);
    out = put_field(open_field(out, 1, sizes.entry), column->key.data, column->key.size);
    out = open_field(open_field(out, 2, sizes.feature), column->kind, sizes.list);
    if (start == stop) return out;
    if (column->kind == TFR_FLOAT) return put_field(out, column->values + 4 * start, sizes.packed);
    if (column->kind == TFR_INT64) {
        out = open_field(out, 1, sizes.packed);
        for (int64_t i = start; i < stop; i++) out = put_varint(out, tfr_load64(column->values + 8 * i));
        return out;
    }
    const int64_t *splits = column->value_splits;
    for (int64_t i = start; i < stop; i++)
        out = put_field(out, column->values + splits[i], (size_t)(splits[i + 1] - splits[i]));
    return out;
}

/* The commonest feature is one number under a short key, where each length takes one byte. */
#define SCALAR_OVERHEAD 10 /* five tags and five lengths */

/* Return the size of the cell's number, or 0 if it is no such feature. */
TFR_INLINE size_t scalar_size(const tfr_table_column *column, size_t row) {
    int64_t start = column->row_splits[row];
    if (column->kind == TFR_BYTES || column->key.size > 100 || column->row_splits[row + 1] != start + 1) return 0;
    return column->kind == TFR_FLOAT ? 4 : varint_size(tfr_load64(column->values + 8 * start));
}

TFR_INLINE uint8_t *put_scalar(tfr_table_column column, size_t row, size_t size, uint8_t *out) {
    int64_t start = column.row_splits[row];
    uint32_t head = 0x0a | (uint32_t)(column.key.size + size + 8) << 8 | 0x0a << 16 | (uint32_t)column.key.size << 24;
    uint64_t tail = 0x12 | (size + 4) << 8 | (uint64_t)(column.kind << 3 | 2) << 16 | (size + 2) << 24 |
                    (uint64_t)0x0a << 32 | (uint64_t)size << 40;
    memcpy(out, &head, 4);
    memcpy(out + 4, column.key.data, column.key.size);
    out += 4 + column.key.size;
    memcpy(out, &tail, 8); /* The number, and what follows it, overwrite the last two bytes. */
    if (column.kind == TFR_INT64) return put_varint(out + 6, tfr_load64(column.values + 8 * start));
    memcpy(out + 6, column.values + 4 * start, 4);
    return out + 10;
}

void tfr_measure_rows(const tfr_table_column *columns, size_t column_count, size_t n, int64_t *offsets) {
    memset(offsets, 0, (n + 1) * sizeof *offsets);
    for (size_t c = 0; c < column_count; c++) {
        const tfr_table_column column = columns[c]; /* a copy, which the stores cannot alias */
        for (size_t row = 0; row < n; row++) {
            if (!column.present[row]) continue;
            size_t size = scalar_size(&column, row);
            size = size ? SCALAR_OVERHEAD + column.key.size + size : field_size(measure_cell(&column, row).entry);
            offsets[row + 1] += (int64_t)size;
        }
    }
    for (size_t row = 0; row < n; row++)
        offsets[row + 1] = offsets[row] + TFR_FRAME_BYTES + (int64_t)field_size((size_t)offsets[row + 1]);
}

static void put_checksum(uint8_t *data, size_t size) {
    uint32_t checksum = tfr_masked_crc(data, size);
    memcpy(data + size, &checksum, sizeof checksum);
}

void tfr_frame_rows(const tfr_table_column *columns, size_t column_count, size_t n, const int64_t *offsets,
                    uint8_t *out) {
    for (size_t row = 0; row < n; row++) {
        uint8_t *header = out + offsets[row], *payload = header + TFR_HEADER_BYTES;
        uint64_t length = (uint64_t)(offsets[row + 1] - offsets[row]) - TFR_FRAME_BYTES;
        size_t features = (size_t)length - 2; /* The payload is one field, so this undoes field_size. */
        while (field_size(features) > length) features--;
        uint8_t *next = open_field(payload, 1, features);
        for (const tfr_table_column *column = columns; column < columns + column_count; column++) {
            if (!column->present[row]) continue;
            size_t size = scalar_size(column, row);
            next = size ? put_scalar(*column, row, size, next) : put_cell(column, row, next);
        }
        memcpy(header, &length, sizeof length);
        put_checksum(header, sizeof length);
        put_checksum(payload, (size_t)length);
    }
}
