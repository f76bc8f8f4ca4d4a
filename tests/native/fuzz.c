/* libFuzzer's entry to all kernels. The first byte picks one, the next few its parameters.
 * Every buffer has its exact size, so the sanitizers see any step outside. */
#include <assert.h>
#include <stdlib.h>

#include "crc32c.h"
#include "encode.h"
#include "example.h"
#include "framing.h"
#include "packing.h"
#include "resize.h"
#include "table.h"
#include "template.h"
#include "varint.h"

#define SLOTS 3
#define PARAMETERS (1 + 2 * SLOTS)

static void *exact(size_t size) { return malloc(size ? size : 1); }

static void fuzz_framing(const uint8_t *parameters, tfr_span input) {
    assert(tfr_crc32c(parameters[1], input.data, input.size) == tfr_crc32c_table(parameters[1], input.data, input.size));
    uint8_t *data = memcpy(exact(input.size), input.data, input.size);
    tfr_span buf = {data, input.size};
    /* A fuzzer never guesses a checksum, so mend those of the first headers. */
    for (size_t at = 0, left = parameters[2] % 8; left-- && buf.size - at >= TFR_HEADER_BYTES;) {
        uint32_t crc = tfr_masked_crc(data + at, 8);
        tfr_span payload;
        memcpy(data + at + 8, &crc, 4);
        if (!tfr_payload_at(buf, at, &payload)) break;
        at += payload.size + TFR_FRAME_BYTES;
    }
    int64_t starts[4];
    for (size_t position = 0; position < buf.size; position = tfr_find_header(buf, position + 1)) {
        size_t count = 0, first = position;
        uint64_t limit = parameters[3] & 1 ? UINT64_MAX : parameters[4];
        tfr_status status = tfr_scan(buf, &position, limit, parameters[3] & 2, starts, 4, &count);
        assert(first <= position && position <= buf.size && (status == TFR_OK) == (position == buf.size));
        if (status == TFR_OK) break;
    }
    free(data);
}

static tfr_slot make_slot(const char *key, uint8_t first, uint8_t second) {
    static const uint8_t fill[8 * sizeof(tfr_span)];
    tfr_slot slot = {.key = {(const uint8_t *)key, strlen(key)}, .kind = 1 + first % 3, .layout = first / 3 % 5};
    slot.is_list = slot.layout == TFR_STEPS;
    slot.count = second % 4;
    slot.required = second & 4 || slot.layout == TFR_RAW;
    slot.nullable = first & 128;
    slot.fill = second & 8 ? fill : NULL;
    if (slot.layout == TFR_RAW) slot.kind = TFR_BYTES;
    if (slot.kind == TFR_BYTES) slot.width = slot.layout == TFR_RAW ? 1 : sizeof(tfr_span);
    else slot.width = slot.kind == TFR_FLOAT ? 4u << (second >> 4 & 1) : 1u << (second >> 4 & 3);
    slot.min = second & 64 ? INT64_MIN : -100;
    slot.max = second & 64 ? INT64_MAX : 100;
    return slot;
}

static tfr_schema make_schema(const uint8_t *parameters, const char *second_key) {
    static tfr_slot slots[SLOTS];
    static tfr_template templates[SLOTS];
    static uint32_t table[4];
    const char *keys[SLOTS] = {"a", second_key, "a_longer_name"};
    for (int s = 0; s < SLOTS; s++) slots[s] = make_slot(keys[s], parameters[1 + 2 * s], parameters[2 + 2 * s]);
    tfr_schema schema = {slots, 1 + parameters[0] / 4 % SLOTS, memset(table, 0, sizeof table), 4,
                         memset(templates, 0, sizeof templates), parameters[0] & 64, parameters[0] & 128};
    tfr_schema_index(&schema);
    return schema;
}

static void fuzz_example(const uint8_t *parameters, tfr_span input) {
    enum { N = 6, EMPTY_ROW = 2 /* gives padding something to do */ };
    tfr_schema schema = make_schema(parameters, "");
    const tfr_slot *slots = schema.slots;
    tfr_span records[N];
    for (int row = 0; row < N; row++) records[row] = (tfr_span){input.data, row == EMPTY_ROW ? 0 : input.size};
    if (!(parameters[2] & 128)) records[EMPTY_ROW] = input;
    size_t measured[SLOTS];
    tfr_column columns[SLOTS + 1] = {0};
    tfr_columns_init(&schema, columns);
    uint8_t flags[N] = {0};
    for (size_t s = 0; s < schema.slot_count; s++) {
        if (slots[s].nullable) columns[s].missing = calloc(N, 1);
        if (tfr_is_deferred(&slots[s])) columns[s].cells = exact(N * sizeof(tfr_span));
        else columns[s].values = exact(N * slots[s].count * slots[s].width);
        if (tfr_is_deferred(&slots[s]) && parameters[2 + 2 * s] & 128) columns[s].widths = calloc(N, sizeof(size_t));
    }
    if (!(tfr_locate(&schema, records, N, columns, flags) & TFR_NEEDS_FALLBACK)) {
        for (size_t s = 0; s < schema.slot_count; s++) {
            if (!tfr_is_deferred(&slots[s])) continue;
            measured[s] = columns[s].value_count;
            bool fits = !columns[s].widths || tfr_widen(&columns[s], N, 1 + parameters[1] % 7, 1 + parameters[3] % 7);
            assert(fits && columns[s].value_count >= measured[s]);
            columns[s].values = exact(columns[s].value_count * slots[s].width);
            columns[s].row_splits = memset(exact((N + 1) * 8), 0, 8);
            columns[s].step_splits = memset(exact((columns[s].step_count + 1) * 8), 0, 8);
        }
        /* Unless a record needs the fallback, the second pass must fill exactly what the first has measured. */
        bool good = !(tfr_fill(&schema, N, columns, flags) & TFR_NEEDS_FALLBACK);
        for (size_t s = 0; good && s < schema.slot_count; s++) {
            const tfr_column *column = &columns[s];
            if (slots[s].layout == TFR_RAGGED) assert((size_t)column->row_splits[N] == measured[s]);
            if (slots[s].layout == TFR_STEPS)
                assert((size_t)column->row_splits[N] == column->step_count &&
                       (size_t)column->step_splits[column->step_count] == measured[s]);
        }
    }
    for (int row = 1; row < N; row++) assert(row == EMPTY_ROW || flags[row] == flags[0]);
    for (int s = 0; s < SLOTS; s++) {
        free(columns[s].values), free(columns[s].cells), free(columns[s].widths);
        free(columns[s].row_splits), free(columns[s].step_splits), free(columns[s].missing);
    }
}

static void assert_same_rows(const tfr_table *one, const tfr_table *other) {
    assert(one->rows == other->rows && one->used_bytes == other->used_bytes);
    for (size_t s = 0; s < one->schema->slot_count; s++)
        for (int array = 0; array < TFR_ARRAYS; array++) {
            size_t size = tfr_table_bytes(one, s, array);
            const void *a = one->outputs[s].arrays[array].data, *b = other->outputs[s].arrays[array].data;
            assert(size == tfr_table_bytes(other, s, array));
            if (array != TFR_VALUES || !tfr_is_object(&one->schema->slots[s])) assert(!size || !memcmp(a, b, size));
            else
                for (const tfr_span *x = a, *y = b; size; size -= sizeof *x, x++, y++)
                    assert(x->size == y->size && (!x->size || !memcmp(x->data, y->data, x->size)));
        }
}

/* The first two bytes of the input change one of the rest, in some rows. A table must come out the same with the
 * fastest templates, with the plain ones, and with none. */
static void fuzz_table(const uint8_t *parameters, tfr_span input) {
    enum { N = 7, WAYS = 3 };
    if (input.size < 3) return;
    tfr_span record = {input.data + 2, input.size - 2}, spans[N];
    uint8_t *changed = memcpy(exact(record.size), record.data, record.size), flags[WAYS][N] = {0};
    changed[input.data[0] % record.size] ^= input.data[1];
    for (int row = 0; row < N; row++) spans[row] = (tfr_span){row == 3 || row == 5 ? changed : record.data, record.size};
    tfr_schema schema = make_schema(parameters, "a_name_whose_middle_no_look_covers");
    tfr_heap *heap = tfr_heap_new(1 << 18);
    static atomic_bool cancelled;
    tfr_table tables[WAYS];
    tfr_outcome outcomes[WAYS];
    for (int way = 0; way < WAYS; way++) {
        tfr_table *table = &tables[way];
        tfr_take_numbers = tfr_take_numbers_plain;
        if (way == 0) tfr_template_init();
        if (way == 2) memset(schema.templates, 0, SLOTS * sizeof *schema.templates);
        *table = (tfr_table){.schema = &schema, .heap = heap, .keeps_text = parameters[0] & 16,
                             .limit_bytes = parameters[4] & 128 ? 32u * parameters[5] : 1 << 24};
        assert(tfr_table_init(table));
        for (size_t s = 0; s < schema.slot_count; s++) table->outputs[s].padded = parameters[2] & 128 && schema.slots[s].kind != TFR_BYTES;
        tfr_batches batches = {spans, N, 1 + parameters[1] % 4, 1 + parameters[3] % 4, false, parameters[0] & 32 ? flags[way] : NULL};
        outcomes[way] = tfr_table_add(table, batches, &cancelled);
        assert(outcomes[way] == outcomes[0] && !memcmp(flags[way], flags[0], N));
        assert(outcomes[way] != TFR_DONE || table->rows == N);
        assert(table->rows <= batches.first || table->used_bytes <= table->limit_bytes);
        assert_same_rows(table, &tables[0]);
    }
    tfr_template_init();
    for (int way = 0; way < WAYS; way++) tfr_table_free(&tables[way]);
    tfr_heap_release(heap);

    /* Only the bytes that are known exist. */
    size_t known = record.size * parameters[6] / 255;
    uint8_t *head = memcpy(exact(known), record.data, known);
    tfr_span value = tfr_large_value(&schema, (tfr_span){head, record.size}, known, 1);
    assert(!value.size || (value.data > head && (size_t)(value.data - head) + value.size <= record.size));
    free(head), free(changed);
}

static void fuzz_resize(const uint8_t *parameters, tfr_span input) {
    size_t step = 1 + parameters[1] % 4, channels = 1 + parameters[1] / 4 % step, width = 1 + parameters[2] % 32;
    size_t height = input.size / (width * step);
    if (!height) return;
    tfr_axis x = {width, 1 + parameters[3] % 24, parameters[6] / 1024.0f, (float)width - parameters[5] / 512.0f, parameters[3] & 64};
    tfr_axis y = {height, 1 + parameters[4] % 24, parameters[5] / 1024.0f, (float)height - parameters[6] / 512.0f, false};
    tfr_form form = {channels, parameters[4] & 32, parameters[4] & 64, parameters[4] & 128, {1, 2, 3, 4}, {0, -1, 1, 9}};
    void *out = malloc(x.to * y.to * channels * (form.floats ? sizeof(float) : 1));
    bool done = tfr_resize(input.data + input.size % (width * step), width * step, step, out, &form, x, y);
    assert(done);
    free(out);
}

/* The input is the values of a column of each kind. The frames must be whole, and fill what was measured. */
static void fuzz_encode(const uint8_t *parameters, tfr_span input) {
    enum { N = 3 };
    int64_t size = (int64_t)input.size, row_splits[SLOTS][N + 1], offsets[N + 1], starts[N];
    int64_t value_splits[] = {0, 0, size * parameters[1] / 255, size}, counts[SLOTS] = {3, size / 4, size / 8};
    uint8_t present[SLOTS][N];
    tfr_table_column columns[SLOTS];
    for (int s = 0; s < SLOTS; s++) {
        int64_t *splits = row_splits[s];
        splits[0] = 0, splits[1] = splits[2] = counts[s] * parameters[2 + s] / 255, splits[3] = counts[s];
        for (int row = 0; row < N; row++) present[s][row] = parameters[5] >> (s + row) & 1;
        tfr_span key = {input.data, input.size * parameters[6] / 255};
        columns[s] = (tfr_table_column){key, (tfr_kind)(1 + s), present[s], splits, input.data, value_splits};
    }
    tfr_measure_rows(columns, SLOTS, N, offsets);
    size_t total = (size_t)offsets[N], position = 0, count = 0;
    uint8_t *out = exact(total), flags[N] = {0};
    tfr_frame_rows(columns, SLOTS, N, offsets, out);
    tfr_status status = tfr_scan((tfr_span){out, total}, &position, UINT64_MAX, true, starts, N, &count);
    assert(status == TFR_OK && count == N);
    tfr_span records[N];
    for (int row = 0; row < N; row++) tfr_payload_at((tfr_span){out, total}, (size_t)starts[row], &records[row]);
    tfr_schema schema = {.table = (uint32_t[1]){0}, .table_size = 1};
    tfr_column none = {0};
    tfr_columns_init(&schema, &none);
    assert(tfr_locate(&schema, records, N, &none, flags) == 0);
    free(out);
}

/* Each byte of the input is a size. No bin may be empty, or hold too much or too many. */
static void fuzz_best_fit(const uint8_t *parameters, tfr_span input) {
    size_t columns = 1 + parameters[1] % 3, items = input.size / columns;
    int64_t widths[3], most = 1 + parameters[5], *sizes = exact(items * columns * 8), *bins = exact(items * 8);
    for (size_t column = 0; column < 3; column++) widths[column] = parameters[2 + column];
    for (size_t i = 0; i < items * columns; i++) sizes[i] = input.data[i] % (widths[i % columns] + 1);
    int64_t count = tfr_best_fit(sizes, items, widths, columns, most, bins);
    int64_t *used = calloc(items * columns + 1, 8), *segments = calloc(items + 1, 8);
    for (size_t item = 0; item < items; item++) {
        assert(0 <= bins[item] && bins[item] < count && ++segments[bins[item]] <= most);
        for (size_t column = 0; column < columns; column++)
            assert((used[(size_t)bins[item] * columns + column] += sizes[item * columns + column]) <= widths[column]);
    }
    for (int64_t bin = 0; bin < count; bin++) assert(segments[bin]);
    free(sizes), free(bins), free(used), free(segments);
}

/* The input is the values and, as signed bytes, the segments. These and the splits may be out of bounds. */
static void fuzz_fill_packed(const uint8_t *parameters, tfr_span input) {
    enum { N = 2 };
    size_t width = parameters[1], value_bytes = parameters[2] % 9, count = input.size / 3, cells = N * width;
    int64_t splits[N + 1] = {(int8_t)parameters[3] % 8, (int8_t)parameters[4] % 8, (int8_t)parameters[5] % 8};
    tfr_span buffers[] = {input, {input.data + input.size / 2, input.size - input.size / 2}};
    tfr_segment *segments = exact(count * sizeof *segments);
    const int8_t *numbers = (const int8_t *)input.data;
    for (size_t s = 0; s < count; s++, numbers += 3) segments[s] = (tfr_segment){numbers[0] % 3, numbers[1], numbers[2]};
    uint8_t *values = exact(cells * value_bytes);
    int32_t *ids = exact(cells * 4), *positions = exact(cells * 4);
    if (tfr_fill_packed(buffers, 2, segments, count, splits, N, width, value_bytes, values, ids, positions))
        for (size_t i = 0; i < cells; i++)
            assert(positions[i] == 0 || (ids[i] && ids[i] == ids[i - 1] && positions[i] == positions[i - 1] + 1));
    free(segments), free(values), free(ids), free(positions);
}

/* Each byte of the input is a weight, from 1 to 7 * 2^51. No source may get a whole row from its share. */
static void fuzz_schedule_mix(const uint8_t *parameters, tfr_span input) {
    size_t sources = input.size < 64 ? input.size : 64, rows = parameters[1];
    if (!sources) return;
    int64_t *weights = exact(sources * 8), *lags = calloc(sources, 8), *picks = exact(rows * 8), total = 0;
    for (size_t s = 0; s < sources; s++)
        total += weights[s] = (int64_t)(1 + input.data[s] % 7) << (input.data[s] / 8 + parameters[2] % 21);
    tfr_schedule_mix(weights, lags, sources, picks, rows);
    for (size_t row = 0; row < rows; row++) assert(0 <= picks[row] && (size_t)picks[row] < sources);
    for (size_t s = 0; s < sources; s++) assert(-total < lags[s] && lags[s] < total);
    free(weights), free(lags), free(picks);
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    tfr_crc32c_init();
    tfr_varint_init();
    tfr_template_init();
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < PARAMETERS) return 0;
    tfr_span input = {data + PARAMETERS, size - PARAMETERS};
    if (data[0] % 16 == 9) (data[0] & 16 ? fuzz_fill_packed : data[0] & 32 ? fuzz_schedule_mix : fuzz_best_fit)(data, input);
    else if (data[0] % 4 == 1) (data[0] & 4 ? fuzz_encode : fuzz_resize)(data, input);
    else (data[0] % 4 == 0 ? fuzz_framing : data[0] % 4 == 2 ? fuzz_example : fuzz_table)(data, input);
    return 0;
}
