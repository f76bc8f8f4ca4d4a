/* Encoding of a table's rows as framed Examples, in two passes: measure, then write.
 *
 * Threads:  needs no GIL; allocates nothing.
 * Memory:   the caller owns everything, and keeps the columns unchanged over both passes.
 * Input:    trusted. The caller has checked that all splits rise, and stay inside what they split.
 */
#ifndef TFR_ENCODE_H
#define TFR_ENCODE_H

#include "example.h"

/* One feature of n rows. */
typedef struct {
    tfr_span key;
    tfr_kind kind;
    const uint8_t *present;      /* n. A row with 0 gets no such feature */
    const int64_t *row_splits;   /* n + 1, counted in values */
    const uint8_t *values;       /* int64, float32, or the bytes values end to end */
    const int64_t *value_splits; /* bytes only: where each value starts, and the last one ends */
} tfr_table_column;

/* Set offsets[0:n + 1] to where each row's frame starts, and the last one ends. */
void tfr_measure_rows(const tfr_table_column *columns, size_t column_count, size_t n, int64_t *offsets);

/* Write the frames to out[0:offsets[n]]. */
void tfr_frame_rows(const tfr_table_column *columns, size_t column_count, size_t n, const int64_t *offsets,
                    uint8_t *out);

#endif
