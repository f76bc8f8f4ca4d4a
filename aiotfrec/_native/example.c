#include "example.h"

#include "template.h"
#include "values.h"

#define NO_SLOT SIZE_MAX

TFR_INLINE size_t hash_key(tfr_span key) {
    uint64_t hash = key.size;
    for (size_t i = 0; i + 8 < key.size; i += 8) {
        hash = (hash ^ tfr_load64(key.data + i)) * 0x9e3779b97f4a7c15ull;
        hash ^= hash >> 32;
    }
    hash ^= tfr_tail_word(key);
    return (size_t)((hash ^ hash >> 29) * 0xbf58476d1ce4e5b9ull >> 40);
}

TFR_INLINE size_t find_slot(const tfr_schema *schema, tfr_span key, bool is_list) {
    size_t mask = schema->table_size - 1;
    for (size_t i = hash_key(key) & mask; schema->table[i]; i = (i + 1) & mask)
        if (tfr_has_key(&schema->slots[schema->table[i] - 1], key, is_list)) return schema->table[i] - 1;
    return NO_SLOT;
}

void tfr_schema_index(tfr_schema *schema) {
    size_t mask = schema->table_size - 1;
    for (size_t s = 0; s < schema->slot_count; s++) {
        tfr_make_template(&schema->slots[s], &schema->templates[s]);
        size_t i = hash_key(schema->slots[s].key) & mask;
        while (schema->table[i]) i = (i + 1) & mask;
        schema->table[i] = (uint32_t)s + 1;
    }
}

void tfr_columns_init(const tfr_schema *schema, tfr_column *columns) {
    for (size_t s = 0; s < schema->slot_count; s++) {
        columns[s].slot = &schema->slots[s], columns[s].successor = columns;
        columns[s].template = schema->templates[s].head ? &schema->templates[s] : NULL;
    }
    columns[schema->slot_count].successor = columns;
}

TFR_INLINE size_t count_values(const tfr_slot *slot, const tfr_column *column, tfr_span feature, const uint8_t *limit) {
    return column->bounded ? feature.size : tfr_read_values(slot, feature, limit, NULL, TFR_INVALID);
}

/* Count the steps into the column, and return the number of their values, or TFR_INVALID. */
static size_t measure_steps(const tfr_slot *slot, tfr_span list, tfr_column *column) {
    size_t total = 0;
    for (tfr_span step; list.size; column->step_count++) {
        tfr_prefetch(list.data, 4096); /* Each step's place depends on the one before. */
        if (!tfr_take(&list, TFR_TAG(1), &step)) return TFR_INVALID;
        size_t count = count_values(slot, column, step, step.data + step.size);
        if (count == TFR_INVALID || (slot->count && count != slot->count)) return TFR_INVALID;
        total += count;
    }
    return total;
}

static bool accept_missing(const tfr_slot *slot, tfr_column *column, size_t row) {
    size_t size = slot->count * slot->width;
    if (slot->required) return false;
    if (slot->nullable) column->missing[row] = 1;
    if (tfr_is_deferred(slot)) column->cells[row] = (tfr_span){NULL, 0};
    else if (slot->layout == TFR_KNOWN) return true;
    else if (slot->fill) memcpy(column->values + row * size, slot->fill, size);
    else memset(column->values + row * size, 0, size);
    return true;
}

/* Take in a value that is there: a Feature with a kind, or a FeatureList. */
TFR_INLINE bool accept(const tfr_slot *slot, tfr_span value, const uint8_t *limit, tfr_column *column,
                       size_t row) {
    if (TFR_LIKELY(slot->layout == TFR_DENSE)) {
        uint8_t *out = column->values + row * slot->count * slot->width;
        if (slot->count == 1 && tfr_read_scalar(slot, value, limit, out)) return true;
        size_t count = tfr_read_values(slot, value, limit, out, slot->count);
        return count == slot->count || (count == 0 && slot->nullable && accept_missing(slot, column, row));
    }
    if (slot->layout == TFR_RAW) {
        tfr_span list, raw;
        if (!tfr_only(value, TFR_TAG(TFR_BYTES), &list) || !tfr_only(list, TFR_TAG(1), &raw)) return false;
        if (raw.size != slot->count) return false;
        tfr_copy_out(column->values + row * slot->count, raw.data, raw.size);
        return true;
    }
    if (slot->layout == TFR_KNOWN) return true;
    column->cells[row] = value;
    size_t count = slot->layout == TFR_STEPS ? measure_steps(slot, value, column)
                                             : count_values(slot, column, value, limit);
    if (count == TFR_INVALID || (slot->count && count % slot->count)) return false;
    column->value_count += count;
    if (column->widths) column->widths[row] = count;
    return true;
}

TFR_INLINE unsigned locate_record(const tfr_schema *schema, tfr_span record, size_t row, tfr_column *columns) {
    const uint8_t *limit = record.data + record.size;
    size_t found = 0;
    bool skipping = false; /* One unwanted key is mostly followed by another. */
    tfr_column *last = &columns[schema->slot_count]; /* Its successor is the one that records begin with. */
    unsigned flags = 0;
    while (record.size) {
        bool is_list = record.data[0] == TFR_TAG(2);
        tfr_span map, entry, key, value;
        if (!tfr_take(&record, is_list ? TFR_TAG(2) : TFR_TAG(1), &map)) return TFR_NEEDS_FALLBACK;
        if (is_list && !schema->read_lists) continue;
        while (map.size) {
            if (last->successor->template && !is_list && !skipping) last = tfr_take_numbers(last, &map, row, &found);
            if (!map.size) break;
            if (!tfr_take(&map, TFR_TAG(1), &entry) || !tfr_take(&entry, TFR_TAG(1), &key) ||
                !tfr_only(entry, TFR_TAG(2), &value))
                return TFR_NEEDS_FALLBACK;
            tfr_column *column = last->successor;
            if (!column->slot || !tfr_has_key(column->slot, key, is_list)) {
                size_t s = find_slot(schema, key, is_list);
                if (s == NO_SLOT) {
                    if (schema->flag_unknown_keys) flags = TFR_UNKNOWN_KEY;
                    skipping = true;
                    continue;
                }
                column = last->successor = &columns[s];
            }
            const tfr_slot *slot = (last = column)->slot;
            skipping = false;
            if (column->seen == row + 1) return TFR_NEEDS_FALLBACK; /* a repeated key */
            column->seen = row + 1;
            found++;
            if (!(value.size || is_list ? accept(slot, value, limit, column, row) : accept_missing(slot, column, row)))
                return TFR_NEEDS_FALLBACK;
        }
    }
    for (size_t s = 0; found < schema->slot_count; s++) {
        if (columns[s].seen == row + 1) continue;
        if (!accept_missing(&schema->slots[s], &columns[s], row)) return TFR_NEEDS_FALLBACK;
        found++;
    }
    return flags;
}

unsigned tfr_locate(const tfr_schema *schema, const tfr_span *records, size_t n, tfr_column *columns,
                    uint8_t *flags) {
    unsigned all = 0;
    for (size_t row = 0; row < n; row++) {
        /* Shuffled records lie anywhere, so the processor cannot see the next one coming. */
        if (row + 4 < n)
            for (size_t i = 0; i < records[row + 4].size && i < 1024; i += 64)
                tfr_prefetch(records[row + 4].data, i);
        all |= flags[row] = (uint8_t)locate_record(schema, records[row], row, columns);
    }
    tfr_copies_done();
    return all;
}

bool tfr_widen(tfr_column *column, size_t n, size_t first, size_t size) {
    column->value_count = 0;
    for (size_t start = 0, rows = first; start < n; start += rows, rows = size) {
        size_t *widths = column->widths + start, widest = 0, room;
        if (rows > n - start) rows = n - start;
        for (size_t i = 0; i < rows; i++) widest = widths[i] > widest ? widths[i] : widest;
        for (size_t i = 0; i < rows; i++) widths[i] = widest;
        if (__builtin_mul_overflow(rows, widest, &room) || room > SIZE_MAX / 32 - column->value_count) return false;
        column->value_count += room;
    }
    return true;
}

/* Append a Feature's values at *done. Only now can an integer turn out too long or too large. */
static bool fill_values(const tfr_slot *slot, tfr_span feature, tfr_column *column, size_t *done) {
    if (feature.size == 0) return true;
    size_t count = tfr_read_values(slot, feature, feature.data + feature.size, column->values + *done * slot->width,
                                   column->value_count - *done);
    if (count == TFR_INVALID) return false;
    *done += count;
    return true;
}

unsigned tfr_fill(const tfr_schema *schema, size_t n, tfr_column *columns, uint8_t *flags) {
    unsigned all = 0;
    for (size_t s = 0; s < schema->slot_count; s++) {
        const tfr_slot *slot = &schema->slots[s];
        tfr_column *column = &columns[s];
        size_t values = 0, steps = 0, padding = 0; /* The values include the padding. */
        if (!tfr_is_deferred(slot)) continue;
        int64_t first_value = slot->layout == TFR_STEPS ? column->step_splits[0] : column->row_splits[0];
        for (size_t row = 0; row < n; row++) {
            tfr_span cell = column->cells[row], step;
            size_t start = values;
            bool good = true;
            if (slot->layout == TFR_RAGGED) good = fill_values(slot, cell, column, &values);
            else
                while (good && steps < column->step_count && tfr_take(&cell, TFR_TAG(1), &step)) {
                    good = fill_values(slot, step, column, &values);
                    column->step_splits[++steps] = first_value + (int64_t)(values - padding);
                }
            column->row_splits[row + 1] = column->row_splits[0] + (int64_t)(slot->layout == TFR_RAGGED ? values - padding : steps);
            if (column->widths) {
                size_t gap = start + column->widths[row] - values;
                tfr_zero_out(column->values + values * slot->width, gap * slot->width);
                values += gap, padding += gap;
            }
            if (!good) all |= flags[row] |= TFR_NEEDS_FALLBACK;
        }
        column->value_count = values;
    }
    tfr_copies_done();
    return all;
}

tfr_span tfr_large_value(const tfr_schema *schema, tfr_span record, size_t known, size_t least) {
    const size_t field = 6; /* the most that tfr_take reads */
    tfr_span map, entry, key, feature, list, value;
    if (known < field || !tfr_take(&record, TFR_TAG(1), &map)) return (tfr_span){0};
    const uint8_t *start = map.data;
    for (known -= field; (size_t)(map.data - start) + 2 * field <= known;) {
        if (!tfr_take(&map, TFR_TAG(1), &entry) || !tfr_take(&entry, TFR_TAG(1), &key)) break;
        if ((size_t)(entry.data - start) + 3 * field > known) break;
        size_t s = entry.size < least ? NO_SLOT : find_slot(schema, key, false);
        if (s != NO_SLOT && schema->slots[s].layout != TFR_RAW && schema->slots[s].layout != TFR_KNOWN &&
            tfr_only(entry, TFR_TAG(2), &feature) && tfr_only(feature, TFR_TAG(TFR_BYTES), &list) &&
            tfr_only(list, TFR_TAG(1), &value))
            return value;
    }
    return (tfr_span){0};
}
