#include "table.h"

#include <stdlib.h>

#include "copy.h"
#include "framing.h"

#define MOST_BOUNDED_BYTES (1 << 20)
#define TEXT_BASE 2 /* Kept text may move, so its spans hold offsets, which must not look like NULL or TFR_PLACED. */

static size_t value_bytes(const tfr_slot *slot) { return tfr_is_object(slot) ? TFR_OBJECT_BYTES : slot->width; }

bool tfr_table_init(tfr_table *table) {
    const tfr_schema *schema = table->schema;
    table->failed_slot = schema->slot_count;
    table->outputs = calloc(schema->slot_count + 1, sizeof *table->outputs);
    table->columns = calloc(schema->slot_count + 1, sizeof *table->columns);
    if (!table->outputs || !table->columns) return false;
    tfr_columns_init(schema, table->columns);
    for (const tfr_slot *slot = schema->slots; slot < schema->slots + schema->slot_count; slot++) {
        table->deferred += tfr_is_deferred(slot);
        table->row_bytes += slot->nullable + (tfr_is_deferred(slot) ? 8 : slot->count * value_bytes(slot));
    }
    return true;
}

void tfr_table_free(tfr_table *table) {
    for (size_t s = 0; table->outputs && s < table->schema->slot_count; s++)
        for (int array = 0; array < TFR_ARRAYS; array++) tfr_block_free(&table->outputs[s].arrays[array]);
    tfr_block_free(&table->scratch), tfr_block_free(&table->text);
    free(table->outputs), free(table->columns);
    table->outputs = NULL, table->columns = NULL;
}

size_t tfr_table_bytes(const tfr_table *table, size_t s, int array) {
    const tfr_slot *slot = &table->schema->slots[s];
    const tfr_output *output = &table->outputs[s];
    if (!output->arrays[array].data) return 0;
    if (array == TFR_VALUES) return output->values * slot->width;
    return array == TFR_MISSING ? table->rows : 8 * (1 + (array == TFR_ROW_SPLITS ? table->rows : output->steps));
}

/* Return where `more` bytes can follow those in use, or NULL. Splits start with their 0, and end on the last. */
static void *room_in(tfr_table *table, size_t s, int array, size_t more, double growth) {
    tfr_block *block = &table->outputs[s].arrays[array];
    size_t used = tfr_table_bytes(table, s, array), last = array == TFR_ROW_SPLITS || array == TFR_STEP_SPLITS ? 8 : 0;
    if (!tfr_block_reserve(table->heap, block, used, (used ? used : last) + more, growth))
        return table->failed_slot = s, NULL;
    return used ? block->data + used - last : memset(block->data, 0, last);
}

/* Point the columns at their room for the first pass. */
static bool before_locate(tfr_table *table, size_t n, bool bounded, double growth) {
    size_t each = n * (sizeof(tfr_span) + sizeof(size_t));
    if (!tfr_block_reserve(table->heap, &table->scratch, 0, table->deferred * each, 1)) return false;
    uint8_t *scratch = table->scratch.data;
    for (size_t s = 0; s < table->schema->slot_count; s++) {
        const tfr_slot *slot = &table->schema->slots[s];
        tfr_column *column = &table->columns[s];
        column->seen = column->value_count = column->step_count = 0;
        if (slot->nullable) {
            if (!(column->missing = room_in(table, s, TFR_MISSING, n, growth))) return false;
            memset(column->missing, 0, n);
        }
        if (tfr_is_deferred(slot)) {
            bool padded = table->outputs[s].padded;
            column->cells = (void *)scratch, scratch += each;
            column->widths = padded ? memset(column->cells + n, 0, n * sizeof(size_t)) : NULL;
            column->bounded = bounded && !padded && !slot->count && slot->kind == TFR_INT64;
        } else if (slot->layout != TFR_KNOWN) {
            column->value_count = n * slot->count;
            if (!(column->values = room_in(table, s, TFR_VALUES, column->value_count * slot->width, growth))) return false;
        }
    }
    return true;
}

/* What the deferred columns take, by their counts. SIZE_MAX if that is too much to count. */
static size_t deferred_bytes(const tfr_table *table) {
    size_t total = 0, bytes;
    for (size_t s = 0; table->deferred && s < table->schema->slot_count; s++) {
        const tfr_slot *slot = &table->schema->slots[s];
        if (tfr_is_deferred(slot) && (__builtin_mul_overflow(table->columns[s].value_count, value_bytes(slot), &bytes) ||
                                      __builtin_add_overflow(total, bytes + 8 * table->columns[s].step_count, &total)))
            return SIZE_MAX;
    }
    return total;
}

static bool before_fill(tfr_table *table, size_t n, double growth) {
    for (size_t s = 0; s < table->schema->slot_count; s++) {
        const tfr_slot *slot = &table->schema->slots[s];
        tfr_column *column = &table->columns[s];
        if (!tfr_is_deferred(slot)) continue;
        if (!(column->values = room_in(table, s, TFR_VALUES, column->value_count * slot->width, growth)) ||
            !(column->row_splits = room_in(table, s, TFR_ROW_SPLITS, 8 * n, growth)) ||
            (slot->layout == TFR_STEPS &&
             !(column->step_splits = room_in(table, s, TFR_STEP_SPLITS, 8 * column->step_count, growth))))
            return false;
    }
    return true;
}

/* Add up the content of the slice's bytes values, and say whether one of them is its hole. */
static size_t text_bytes(const tfr_table *table, tfr_span hole, bool *has_hole) {
    size_t total = 0;
    for (size_t s = 0; s < table->schema->slot_count; s++) {
        const tfr_span *spans = (const void *)table->columns[s].values;
        for (size_t i = 0; tfr_is_object(&table->schema->slots[s]) && i < table->columns[s].value_count; i++) {
            total += spans[i].size;
            *has_hole |= spans[i].data == hole.data && spans[i].size == hole.size;
        }
    }
    return total;
}

static bool keep_text(tfr_table *table, const tfr_slice *slice, size_t bytes, double growth) {
    if (!tfr_block_reserve(table->heap, &table->text, table->text_bytes, table->text_bytes + bytes, growth)) return false;
    for (size_t s = 0; s < table->schema->slot_count; s++) {
        tfr_span *spans = (void *)table->columns[s].values;
        for (size_t i = 0; tfr_is_object(&table->schema->slots[s]) && i < table->columns[s].value_count; i++) {
            if (!spans[i].data) continue;
            if (spans[i].data == slice->hole.data && spans[i].size == slice->hole.size) {
                spans[i] = (tfr_span){TFR_PLACED, slice->placed};
                continue;
            }
            tfr_copy_out(table->text.data + table->text_bytes, spans[i].data, spans[i].size);
            spans[i].data = (const uint8_t *)(TEXT_BASE + table->text_bytes);
            table->text_bytes += spans[i].size;
        }
    }
    tfr_copies_done();
    return true;
}

/* A job that would outgrow its limit will end there. */
static double growth_with(const tfr_table *table, const tfr_slice *slice, size_t bytes) {
    double most = (double)table->limit_bytes / (double)(table->used_bytes + bytes + 1);
    return slice->growth < most ? slice->growth : most;
}

tfr_outcome tfr_table_append(tfr_table *table, const tfr_slice *slice, unsigned refused) {
    const tfr_schema *schema = table->schema;
    size_t n = slice->count, bytes, most = SIZE_MAX / 4096;
    size_t room = table->limit_bytes > table->used_bytes ? table->limit_bytes - table->used_bytes : 0;
    tfr_outcome too_much = slice->unlimited || room > most ? TFR_NO_MEMORY : TFR_NO_ROOM;
    if (too_much == TFR_NO_MEMORY) room = most;
    if (__builtin_mul_overflow(n, table->row_bytes, &bytes) || bytes > room) return too_much;

    /* With room for an integer in each byte, there is no need to count them first. */
    bool bounded = slice->bytes <= MOST_BOUNDED_BYTES && table->used_bytes + bytes + 16 * slice->bytes <= table->limit_bytes;
    if (!before_locate(table, n, bounded, growth_with(table, slice, bytes))) return TFR_NO_MEMORY;
    if (tfr_locate(schema, slice->records, n, table->columns, slice->flags) & (refused | TFR_NEEDS_FALLBACK))
        return TFR_UNUSUAL;

    if (table->deferred) {
        for (size_t s = 0; s < schema->slot_count; s++)
            if (table->columns[s].widths && !tfr_widen(&table->columns[s], n, slice->first, slice->size))
                return table->failed_slot = s, too_much;
        size_t more = deferred_bytes(table);
        if (more > room - bytes) return too_much;
        if (!before_fill(table, n, growth_with(table, slice, bytes + more))) return TFR_NO_MEMORY;
        if (tfr_fill(schema, n, table->columns, slice->flags) & TFR_NEEDS_FALLBACK) return TFR_UNUSUAL;
        bytes += deferred_bytes(table);
    }
    bool has_hole = !slice->hole.size;
    size_t text = text_bytes(table, slice->hole, &has_hole);
    if (!has_hole) return TFR_UNUSUAL;
    if (text > room - bytes) return too_much;
    bytes += text;
    if (table->keeps_text && !keep_text(table, slice, text - slice->hole.size, growth_with(table, slice, bytes)))
        return TFR_NO_MEMORY;

    for (size_t s = 0; s < schema->slot_count; s++)
        table->outputs[s].values += table->columns[s].value_count, table->outputs[s].steps += table->columns[s].step_count;
    table->rows += n, table->used_bytes += bytes;
    return TFR_DONE;
}

/* Narrow a span to its payload. Shuffled records lie anywhere, so the processor cannot see the next one coming. */
static bool unframe(const tfr_batches *batches, size_t row) {
    if (row + 16 < batches->count) tfr_prefetch(batches->spans[row + 16].data, 0);
    return tfr_payload_at(batches->spans[row], 0, &batches->spans[row]);
}

tfr_outcome tfr_table_add(tfr_table *table, tfr_batches batches, const atomic_bool *cancelled) {
    size_t n = batches.count, start = 0, unframed = batches.framed ? 0 : n;
    size_t slice_bytes = tfr_slice_bytes(table->schema->slot_count);
    tfr_outcome outcome, result = TFR_DONE;
    tfr_block scratch = {0};
    do {
        size_t stop = start, bytes = 0;
        do {
            size_t rows = stop ? batches.size : batches.first;
            for (size_t end = rows < n - stop ? stop + rows : n; stop < end; bytes += batches.spans[stop++].size)
                if (stop == unframed && !unframe(&batches, unframed++)) return tfr_block_free(&scratch), TFR_UNUSUAL;
        } while (stop < n && bytes < slice_bytes && stop - start < TFR_SLICE_RECORDS);
        if (!batches.flags && !tfr_block_reserve(NULL, &scratch, 0, stop - start, 1)) return tfr_block_free(&scratch), TFR_NO_MEMORY;
        tfr_slice slice = {
            .records = batches.spans + start, .count = stop - start, .bytes = bytes,
            .flags = memset(batches.flags ? batches.flags + start : scratch.data, 0, stop - start),
            .growth = stop < n ? 1.04 * (double)n / (double)stop : 1, .unlimited = stop <= batches.first,
            .first = start ? batches.size : batches.first, .size = batches.size,
        };
        outcome = tfr_table_append(table, &slice, batches.flags ? 0 : ~0u);
        if (outcome == TFR_NO_ROOM && slice_bytes) slice_bytes = 0, outcome = TFR_DONE; /* Go on a batch at a time. */
        else if (outcome == TFR_UNUSUAL && batches.flags) result = outcome, outcome = TFR_DONE, start = stop;
        else start = stop;
    } while (!outcome && start < n && !*cancelled);
    tfr_block_free(&scratch);
    tfr_table_finish(table, table->rows);
    return outcome == TFR_NO_MEMORY || !result ? outcome : result;
}

static size_t split_at(const tfr_output *output, int array, size_t index) {
    return index ? (size_t)tfr_load64(output->arrays[array].data + 8 * index) : 0;
}

void tfr_table_finish(tfr_table *table, size_t rows) {
    for (size_t s = 0; s < table->schema->slot_count; s++) {
        const tfr_slot *slot = &table->schema->slots[s];
        tfr_output *output = &table->outputs[s];
        if (rows < table->rows && slot->layout != TFR_KNOWN) {
            output->values = tfr_is_deferred(slot) ? split_at(output, TFR_ROW_SPLITS, rows) : rows * slot->count;
            if (slot->layout == TFR_STEPS)
                output->values = split_at(output, TFR_STEP_SPLITS, output->steps = output->values);
        }
        tfr_span *spans = (void *)output->arrays[TFR_VALUES].data;
        for (size_t i = 0; table->keeps_text && tfr_is_object(slot) && i < output->values; i++)
            if ((uintptr_t)spans[i].data >= TEXT_BASE) spans[i].data = table->text.data + ((uintptr_t)spans[i].data - TEXT_BASE);
    }
    table->rows = rows;
    tfr_block_free(&table->scratch);
}
