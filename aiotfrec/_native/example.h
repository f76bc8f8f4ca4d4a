/* Decoding of Example and SequenceExample, in two passes: tfr_locate writes the columns
 * whose size is known and measures the others; tfr_fill then writes those.
 *
 * Only the ordinary encodings are decoded. Anything else, right or wrong, marks the
 * record TFR_NEEDS_FALLBACK, and the caller asks protobuf about it. So no error is worded here.
 *
 * Threads:  needs no GIL; allocates nothing. A schema may be shared between threads.
 * Memory:   the caller owns everything, and keeps the records unchanged over both passes.
 * Input:    untrusted. No read leaves a record, and no write leaves a column.
 */
#ifndef TFR_EXAMPLE_H
#define TFR_EXAMPLE_H

#include "common.h"

/* The field numbers of Feature's oneof. */
typedef enum { TFR_BYTES = 1, TFR_FLOAT, TFR_INT64 } tfr_kind;

typedef enum {
    TFR_DENSE,  /* exactly `count` values a record */
    TFR_RAW,    /* one bytes value of exactly `count` bytes, copied out */
    TFR_RAGGED, /* any number of values a record; a multiple of `count`, unless that is 0 */
    TFR_STEPS,  /* a feature list; exactly `count` values a step, unless that is 0 */
    TFR_KNOWN,  /* not decoded, but not an unknown key either */
} tfr_layout;

enum { TFR_NEEDS_FALLBACK = 1, TFR_UNKNOWN_KEY = 2 /* has a key that the schema lacks */ };

/* See template.h. */
typedef struct {
    uint64_t front[2], front_mask[2], back[2], back_mask[2];
} tfr_looks;

typedef struct {
    tfr_looks by_size[8]; /* of the number, from 1 byte on */
    size_t head;          /* the bytes before it */
    size_t kind;
} tfr_template;

/* One wanted feature. */
typedef struct {
    tfr_span key;
    bool is_list; /* look in feature_lists */
    tfr_kind kind;
    tfr_layout layout;
    size_t count;
    size_t width;        /* bytes of one output value: a tfr_span for bytes, 1 for TFR_RAW */
    int64_t min, max;    /* the integers that fit */
    bool required;
    bool nullable;       /* its column has `missing`, and an empty list is missing from a TFR_DENSE one */
    const uint8_t *fill; /* the row of a missing TFR_DENSE feature; NULL gives zeros */
} tfr_slot;

typedef struct {
    const tfr_slot *slots;
    size_t slot_count;
    uint32_t *table; /* open addressing: a slot's index + 1, or 0 */
    size_t table_size;
    tfr_template *templates; /* one for each slot */
    bool read_lists; /* whether to look at feature_lists at all */
    bool flag_unknown_keys;
} tfr_schema;

/* One slot's output for n records. */
typedef struct tfr_column {
    const tfr_slot *slot;
    const tfr_template *template;  /* NULL if the slot has none */
    struct tfr_column *successor; /* whose key followed this one last time */
    size_t seen;                  /* the last record that had this key, + 1 */
    uint8_t *values;              /* dense and raw: n * count values. Else value_count, before tfr_fill */
    tfr_span *cells;              /* ragged and steps: n, as scratch */
    size_t *widths;               /* NULL, or n zeros to pad: each row's number of values, then its room */
    int64_t *row_splits;          /* ragged and steps: n + 1, of which the first is set */
    int64_t *step_splits;         /* steps: step_count + 1, likewise, before tfr_fill */
    uint8_t *missing;             /* nullable: n zeros, set to 1 for each record that lacks the feature */
    size_t value_count, step_count;
    bool bounded; /* Integers are not counted, so until tfr_fill value_count is only a bound. */
} tfr_column;

TFR_INLINE bool tfr_is_deferred(const tfr_slot *slot) {
    return slot->layout == TFR_RAGGED || slot->layout == TFR_STEPS;
}

/* Fill the templates and the table, which are zeroed. The table's size is a power of two above slot_count. */
void tfr_schema_index(tfr_schema *schema);

/* Prepare zeroed columns: one for each slot, and one more. They may then serve many slices of records. */
void tfr_columns_init(const tfr_schema *schema, tfr_column *columns);

/* Both take n zeroed flags and return all flags or-ed together. The caller sets the columns' pointers, and zeroes
 * `seen` and the counts. After TFR_NEEDS_FALLBACK they hold nothing of use, and tfr_fill must not run. */
unsigned tfr_locate(const tfr_schema *schema, const tfr_span *records, size_t n, tfr_column *columns,
                    uint8_t *flags);
unsigned tfr_fill(const tfr_schema *schema, size_t n, tfr_column *columns, uint8_t *flags);

/* Between the passes, give each row the room of the longest in its batch, and set value_count.
 * tfr_fill then pads with zeros, which the splits do not count. The first batch has `first` rows,
 * the others `size`; neither is 0. False if the values would be too many to count. */
bool tfr_widen(tfr_column *column, size_t n, size_t first, size_t size);

/* Guess which wanted bytes value of a record has `least` bytes or more, from the first `known` bytes. No other byte
 * is read, so the result may lie past those, though within the record. It is empty if none was found. */
tfr_span tfr_large_value(const tfr_schema *schema, tfr_span record, size_t known, size_t least);

#endif
