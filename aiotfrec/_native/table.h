/* The columns of one job, which grow as it decodes slices of records that are still in the cache.
 *
 * Threads:  needs no GIL. A table has one user at a time; its schema may be shared.
 * Memory:   the table owns its blocks, and takes them from `heap`. It keeps within `limit_bytes`, counting
 *           what Python will make of the values. Bytes values are spans into the records, unless `keeps_text`.
 * Input:    untrusted, as in example.h.
 */
#ifndef TFR_TABLE_H
#define TFR_TABLE_H

#include <stdatomic.h>

#include "example.h"
#include "heap.h"

#define TFR_SLICE_RECORDS 1024
#define TFR_OBJECT_BYTES 80 /* what a bytes object takes besides its content: its header, and the pointers to it */
#define TFR_PLACED ((const uint8_t *)1) /* as a span's data: the value is the `placed` one whose number is its size */

/* How some work has ended. After any but TFR_DONE, what was done before still stands. */
typedef enum {
    TFR_DONE,
    TFR_NO_ROOM,   /* The rest would exceed the limit. */
    TFR_UNUSUAL,   /* The rest is for Python: a flagged record, damage, or a read that failed or was slow. */
    TFR_NO_MEMORY,
} tfr_outcome;

enum { TFR_VALUES, TFR_ROW_SPLITS, TFR_STEP_SPLITS, TFR_MISSING, TFR_ARRAYS };

typedef struct {
    tfr_block arrays[TFR_ARRAYS];
    size_t values, steps; /* so far. The values include the padding. */
    bool padded;          /* Set this to pad each batch to its longest row, with zeros. */
} tfr_output;

typedef struct {
    const tfr_schema *schema;
    tfr_heap *heap;
    size_t limit_bytes;
    size_t row_bytes; /* what the caller will need for each row; tfr_table_init adds the table's own */
    bool keeps_text;  /* The records are gone after each slice, so bytes values are copied. */

    tfr_output *outputs; /* for each slot */
    size_t rows, used_bytes;
    size_t failed_slot; /* after TFR_NO_MEMORY; past the last if it was for none */
    tfr_column *columns;
    tfr_block scratch, text;
    size_t text_bytes, deferred;
} tfr_table;

/* Records that are decoded together. */
typedef struct {
    const tfr_span *records;
    size_t count, bytes;
    uint8_t *flags;     /* zeroed, one for each record */
    double growth;      /* the job's expected size, over its size with this slice */
    bool unlimited;     /* It is one batch, which cannot be split. */
    size_t first, size; /* the rows of its first batch and of the others, if any output is padded */
    tfr_span hole;      /* a bytes value of its one record that was read to somewhere else, */
    size_t placed;      /* and its number */
} tfr_slice;

TFR_INLINE bool tfr_is_object(const tfr_slot *slot) {
    return slot->kind == TFR_BYTES && slot->layout != TFR_RAW && slot->layout != TFR_KNOWN;
}

/* Set the first five fields, and zero the others. False if memory ran out; free the table all the same. */
bool tfr_table_init(tfr_table *table);
void tfr_table_free(tfr_table *table);

/* The bytes that a slice should have. Each column costs it some time, so wide records go in larger ones. */
TFR_INLINE size_t tfr_slice_bytes(size_t slots) { return 1024 * (slots < 128 ? 128 : slots < 2048 ? slots : 2048); }

/* Add all of a slice's rows, or none. TFR_NEEDS_FALLBACK, or any flag in `refused`, is TFR_UNUSUAL. */
tfr_outcome tfr_table_append(tfr_table *table, const tfr_slice *slice, unsigned refused);

/* Records in memory, in batches of `first` rows and then of `size`; neither is 0. */
typedef struct {
    tfr_span *spans; /* If `framed`, each runs from a header to its buffer's end, and is narrowed here. */
    size_t count, first, size;
    bool framed;
    uint8_t *flags; /* NULL, to stop at a flagged record; or `count` zeros, to go on and flag all */
} tfr_batches;

/* Add as many whole batches as fit, at least one, and finish the table. With `flags`, TFR_UNKNOWN_KEY is no
 * obstacle, and after TFR_UNUSUAL the rows are of no use. A frame that leaves its buffer is TFR_UNUSUAL with no flag. */
tfr_outcome tfr_table_add(tfr_table *table, tfr_batches batches, const atomic_bool *cancelled);

/* Keep only the first `rows`, and make the spans of kept text valid. No output may be padded, unless all
 * rows stay. Call it once, and append nothing afterwards. */
void tfr_table_finish(tfr_table *table, size_t rows);

/* The bytes that are in use of one array. */
size_t tfr_table_bytes(const tfr_table *table, size_t slot, int array);

#endif
